"""Short of descriptors, shared memory or processes, the proxy says so and goes on serving."""

import asyncio
import os
import re
import resource
import sys
from contextlib import AsyncExitStack

import aiohttp
import psutil
import pytest

from llmproxy.relay.parser_pool import ParserPool
from tests.gateway.jobs import process_id
from tests.gateway.wire import connected
from tests.monitor.test_pauses import pause
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually

LARGE = "word " * 600_000


@pytest.fixture
async def limited(serve, tmp_path):
    """Runs the proxy under `ulimit -n`. Its `states()` asks the admin listener on a new connection."""

    async def start(limit, pool):
        config = {"pools": {"default": pool}, "admin": {"listen": "127.0.0.1:0"}, "timeouts": {"grace": 0}}
        gateway = await serve(
            *("--config", write_config(tmp_path / "c.yaml", **config)),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
        )
        admin_url = re.search(r"admin API at (\S+)", gateway.log)[1]

        async def states():
            async with aiohttp.request("GET", f"{admin_url}/api/endpoints") as reply:
                return [endpoint["state"] for endpoint in (await reply.json())["endpoints"]]

        gateway.states = states
        return gateway

    return start


def shortages(gateway):
    return re.findall(r"File descriptors are short, so (.*?)\.", gateway.log)


async def test_a_fleet_with_more_endpoints_than_descriptors_is_polled_and_served(backend, limited):
    fleet = [await backend(f"b{number}") for number in range(300)]
    gateway = await limited(256, pool_of(*fleet, monitor={}, scheduler="round-robin"))
    await gateway.until_metric("llmproxy_ready_endpoints", 300)
    assert len({await gateway.served_by() for _ in fleet}) == 300
    assert await gateway.states() == ["ready"] * 300
    assert await gateway.metric("llmproxy_scrape_errors_total") == 0
    assert shortages(gateway) == ["polls of endpoints take turns"]
    gateway.process.terminate()
    assert await gateway.process.wait() == 0


async def test_doctor_examines_more_endpoints_than_it_has_descriptors(backend, tmp_path):
    fleet = [await backend(f"b{number}") for number in range(200)]
    path = write_config(tmp_path / "c.yaml", pools={"default": pool_of(*fleet)})
    doctor = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "llmproxy", "doctor", "--config", path),
        stdout=asyncio.subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)),
    )
    output, _ = await doctor.communicate()
    assert (doctor.returncode, output.count(b"It is up")) == (0, 200)


async def test_clients_cannot_take_the_descriptors_of_polls_and_of_the_admin_listener(backend, limited):
    gateway = await limited(128, pool_of(a := await backend()))
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connected(gateway)) for _ in range(128)]
        await eventually(clients[-1][0].at_eof)
        await a.stop()

        async def has_state(state):
            return await gateway.states() == [state]

        await eventually(lambda: has_state("ejected"))
        # These take what the polls' connections have freed, so that the next poll needs the reserve.
        clients = [await stack.enter_async_context(connected(gateway)) for _ in range(16)]
        await eventually(clients[-1][0].at_eof)
        await a.start()
        await eventually(lambda: has_state("ready"))
    assert await gateway.served_by() == a.name
    assert shortages(gateway).count("some new connections of clients are closed") == 1


async def test_polls_that_fail_at_once_do_not_hold_the_loop(backend, limited):
    """A poll that fails during a pause is repeated, and with no descriptor it fails without yielding."""
    gateway = await limited(128, pool_of(a := await backend()))
    process = psutil.Process(gateway.process.pid)
    process.rlimit(resource.RLIMIT_NOFILE, (8, 128))
    await a.stop()
    await eventually(lambda: shortages(gateway))
    for _ in range(3):
        await pause(gateway, 0.3)
        # This connection was open before, so it needs no descriptor.
        async with gateway.http.get("/livez", timeout=aiohttp.ClientTimeout(15)) as reply:
            assert await reply.json() == {"status": "ok"}
    await a.start()
    process.rlimit(resource.RLIMIT_NOFILE, (128, 128))
    await gateway.until_metric("llmproxy_ready_endpoints", 1)
    assert await gateway.served_by() == a.name
    assert shortages(gateway) == ["some connections to endpoints cannot be opened"]


async def test_a_large_body_needs_no_shared_memory(backend, limited):
    gateway = await limited(1024, pool_of(a := await backend()))
    process = psutil.Process(gateway.process.pid)
    # No file may grow, so a semaphore cannot be made, just as in a /dev/shm that is full.
    process.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    assert await gateway.served_by(LARGE) == a.name
    [parser] = process.children()
    gateway.process.kill()
    await eventually(lambda: not parser.is_running() or parser.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("program", ["/no/such/python", "false"])
async def test_a_large_body_is_parsed_even_if_no_process_can_start(monkeypatch, caplog, program):
    workers, body = ParserPool(), LARGE.encode()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", program)
            assert [await workers.run("", process_id, body) for _ in range(3)] == [os.getpid()] * 3
        assert caplog.text.count("No parser process can start") == 1
        assert await workers.run("", process_id, body) != os.getpid()
    finally:
        workers.close()
