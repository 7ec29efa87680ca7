"""The time for which the proxy's own process was stopped is held against no endpoint."""

import asyncio
import signal
from itertools import count

import pytest

from tests.support.backend import vllm_metrics
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually

EJECTIONS = "llmproxy_ejections_total"


@pytest.fixture
def serve_pool(serve, tmp_path):
    async def start(*backends, **keys):
        config = write_config(tmp_path / "c.yaml", pools={"default": pool_of(*backends, **keys)})
        return await serve("--config", config)

    return start


async def pause(gateway, seconds):
    gateway.process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        gateway.process.send_signal(signal.SIGCONT)


async def until_polled(backend, target, times):
    def polls():
        return sum(poll.target == target for poll in backend.polls)

    wanted = polls() + times
    await eventually(lambda: polls() >= wanted, timeout=30)


async def test_probes_that_time_out_during_pauses_eject_nobody(backend, serve_pool):
    a = await backend()
    gateway = await serve_pool(a, monitor={"health": "50ms", "timeout": 1})
    probes = count()

    async def frozen_with_the_proxy_twice(received):
        if next(probes) < 2:
            await pause(gateway, 1.2)
        else:
            await received.reply()

    a.health = frozen_with_the_proxy_twice
    await until_polled(a, "/health", 4)
    assert await gateway.metric(EJECTIONS) == 0


async def test_an_endpoint_that_hangs_is_ejected_although_every_probe_meets_a_pause(backend, serve_pool):
    a = await backend()
    gateway = await serve_pool(a, monitor={"health": "50ms", "timeout": 1})
    a.health = lambda _: pause(gateway, 0.4)
    await gateway.until_metric(EJECTIONS, 1)
    assert await gateway.metric("llmproxy_ready_endpoints") == 0


async def test_a_pause_is_no_stall(backend, serve_pool):
    tokens = count(1)
    latest = 0

    async def working(received):
        nonlocal latest
        latest = next(tokens)
        await received.reply(vllm_metrics(running=1, extra=f"vllm:generation_tokens_total {latest}\n"))

    async def frozen_with_the_proxy(received):
        a.metrics = working
        await pause(gateway, 2)
        await received.reply(vllm_metrics(running=1, extra=f"vllm:generation_tokens_total {latest}\n"))

    a = await backend(script=lambda received: received.hang(), metrics=working)
    gateway = await serve_pool(a, monitor={"metrics": 1}, ejection={"stall": 2})
    request = asyncio.create_task(gateway.chat())
    await eventually(lambda: a.requests)
    a.metrics = frozen_with_the_proxy
    await until_polled(a, "/metrics", 2)
    assert await gateway.metric(EJECTIONS) == 0
    request.cancel()


async def test_a_sleeping_engine_does_not_turn_ready_because_its_gauge_aged_in_a_pause(backend, serve_pool):
    a = await backend(metrics=vllm_metrics(extra='vllm:engine_sleep_state{sleep_state="awake"} 0\n'))
    gateway = await serve_pool(a)
    await eventually(lambda: "is asleep" in gateway.log)
    times_ready = gateway.log.count("is ready")
    await pause(gateway, 2.5)
    await until_polled(a, "/metrics", 3)
    gateway.process.send_signal(signal.SIGINT)  # so that the log is complete
    await gateway.process.wait()
    assert gateway.log.count("is ready") == times_ready
