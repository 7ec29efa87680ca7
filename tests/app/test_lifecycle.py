"""Signals, reloads and descriptors, through the real command."""

import asyncio
import resource
import signal
from contextlib import AsyncExitStack

import aiohttp
import pytest

from tests.gateway.wire import (
    NO_POLLS,
    Held,
    arrived,
    connected,
    error_of,
    exchange,
    hanging,
    read_reply,
    request,
)
from tests.support.backend import DONE
from tests.support.proxy import chat_body, pool_of, write_config
from tests.support.waiting import eventually


@pytest.fixture
def config(tmp_path):
    def write(*fleet, pool=None, **keys):
        return write_config(
            tmp_path / "llmproxy.yaml", pools={"default": pool_of(*fleet, **pool or {})}, **keys
        )

    return write


async def until_draining(gateway):
    async def draining():
        return (await gateway.http.get("/health")).status == 503

    await eventually(draining)


async def test_sigterm_fails_health_takes_late_requests_and_lets_streams_finish(backend, serve, config):
    a = await backend(script=(held := Held()))
    gateway = await serve("--config", config(a, timeouts={"grace": 2}))
    streams = [await gateway.open_chat(stream=True)]
    gateway.process.terminate()
    await until_draining(gateway)
    streams.append(await gateway.open_chat(stream=True))
    assert streams[1].headers["Connection"] == "close"

    async def refusing():
        return (await gateway.http.get("/v1/models")).status == 503

    await eventually(refusing)
    assert (await gateway.http.get("/livez")).status == 200
    held.release()
    assert all([(await reply.read()).endswith(DONE) for reply in streams])
    assert await gateway.process.wait() == 0


@pytest.mark.parametrize("second_signal", [False, True])
async def test_what_outlasts_the_drain_ends_with_a_visible_error(backend, serve, config, second_signal):
    a, b = await backend("a", script=Held()), await backend("b", script=hanging, models=["n"])
    timeouts = {"grace": 0, "drain": 600 if second_signal else 0.2}
    gateway = await serve("--config", config(a, b, timeouts=timeouts))
    # It is large, so that there are workers to stop as well.
    unanswered = asyncio.create_task(gateway.chat("x" * 3 * 2**20, model="n"))
    await arrived(1, b)
    async with connected(gateway, request(chat_body(stream=True))) as (reader, _):
        await reader.readuntil(b"word")
        gateway.process.terminate()
        if second_signal:
            await until_draining(gateway)
            gateway.process.send_signal(signal.SIGINT)
        rest = await reader.read()
    assert b"shutting_down" in rest and not rest.endswith(b"0\r\n\r\n")
    assert await error_of(await unanswered) == (503, "shutting_down")
    assert await gateway.process.wait() == 0
    assert "Traceback" not in gateway.log and "Warning" not in gateway.log


async def test_a_reload_keeps_streams_sessions_and_prefixes_and_a_bad_file_changes_nothing(
    backend, serve, config
):
    fleet = [await backend(name) for name in "abcd"]
    slow = await backend("slow", script=(held := Held()), models=["n"])
    gateway = await serve("--config", config(*fleet[:3], slow))
    stream = await gateway.open_chat(model="n", stream=True)
    prompts = [f"{n} " * 5000 for n in range(6)]

    async def homes(**options):
        by_session = [await gateway.served_by(session=str(n), **options) for n in range(6)]
        return by_session, [await gateway.served_by(prompt, **options) for prompt in prompts]

    before = await homes()
    path = config(*fleet, models={"chat": {"targets": [{"name": "m"}]}})
    await gateway.until_metric("llmproxy_config_reloads_total", 1, result="applied")
    assert await homes(model="chat") == before
    path.write_text("pols: {}")
    await gateway.until_metric("llmproxy_config_reloads_total", 1, result="rejected")
    await eventually(lambda: "Keeping the old config" in gateway.log and "pols" in gateway.log)
    assert await homes(model="chat") == before
    config(*fleet, pool={"scheduler": "round-robin"}, auth={"keys": [{"name": "k", "key": "k"}]})
    await gateway.until_metric("llmproxy_config_reloads_total", 2, result="applied")
    assert (await gateway.chat()).status == 401
    assert {await gateway.served_by(headers={"x-api-key": "k"}) for _ in range(4)} == set("abcd")
    gateway.process.send_signal(signal.SIGHUP)
    await gateway.until_metric("llmproxy_config_reloads_total", 3, result="applied")
    held.release()
    assert (await stream.read()).endswith(DONE)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_running_out_of_descriptors_is_survived_and_blamed_on_no_endpoint(backend, serve, config, host):
    a = await backend(script=(held := Held()))
    a.url = f"http://{host}:{a.port}"
    path = config(a, pool={"monitor": NO_POLLS})
    gateway = await serve(
        "--config", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (24, 64))
    )
    streams = [await gateway.open_chat(stream=True) for _ in range(12)]  # more than the soft limit allows
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connected(gateway)) for _ in range(64)]
        await eventually(clients[-1][0].at_eof)
        reader, writer = clients[0]
        writer.write(request())
        reply = await read_reply(reader)
        assert (reply.status, reply.code, reply.headers["Retry-After"]) == (503, "out_of_descriptors", "1")
        held.release()
        assert all([(await reply.read()).endswith(DONE) for reply in streams])

    async def recovered():
        try:
            return (await gateway.chat()).status == 200
        except aiohttp.ClientError:
            return False

    await eventually(recovered)
    assert await gateway.metric("llmproxy_ejections_total") == 0


@pytest.mark.parametrize(("keys", "warned"), [([], True), ([{"name": "k", "key": "k"}], False)])
async def test_an_open_listener_off_loopback_is_warned_of(backend, proxy, caplog, keys, warned):
    a = await backend()
    gateway = await proxy(a)
    assert "Anyone who can reach" not in caplog.text
    gateway.proxy.address = type(gateway.proxy.address)("0.0.0.0", gateway.port)  # with no such socket
    await gateway.reload(pools={"default": pool_of(a)}, auth={"keys": keys})
    assert ("Anyone who can reach" in caplog.text) == warned


@pytest.mark.one_relay
async def test_a_drained_proxy_leaves_a_shared_port_to_the_others(backend, proxy):
    a = await backend(script=Held())
    old = await proxy(a, reuse_port=True)
    stream = await old.open_chat(stream=True)
    await proxy(a, reuse_port=True, listen=f"127.0.0.1:{old.port}")
    draining = asyncio.create_task(old.proxy.drain(grace=False))
    await eventually(lambda: not old.relay.listener.accepting)
    statuses = {
        (await exchange(old, request(b"", method="GET", target="/v1/models"))).status for _ in range(20)
    }
    stream.close()
    await draining
    assert statuses == {200}
