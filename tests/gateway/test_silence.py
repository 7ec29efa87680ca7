"""A silent stream keeps its client's connection, and is cut only for its back end's own silence."""

import asyncio
import signal
from itertools import count
from types import SimpleNamespace

import aiohttp
import pytest

from llmproxy.config.schema import Timeouts
from llmproxy.contract import Progress
from llmproxy.dispatch.silence import abort_for
from llmproxy.protocol.heartbeats import HEARTBEAT
from llmproxy.relay.deadlines import Deadlines
from tests.gateway.wire import IN_ORDER, NO_POLLS, ROLE, Held, hanging, hanging_after_an_event, replying
from tests.support.backend import DONE, event, vllm_metrics
from tests.support.fleet import make_pool
from tests.support.proxy import write_config

QUICK = {"commit": 0.05}
WHOLE = event("Hello") + event("!", "stop") + DONE


async def opening(received):
    await received.start_stream()
    await received.send(ROLE)
    await received.hang()


async def until_heartbeats(reply, number=2):
    assert await reply.content.readexactly(number * len(HEARTBEAT)) == HEARTBEAT * number


async def rest_of(reply):
    return (await reply.content.read()).replace(HEARTBEAT, b"")


@pytest.mark.parametrize("script", [hanging, opening], ids=["no head", "an opening event"])
async def test_a_stream_that_is_kept_alive_can_still_move(backend, proxy, script):
    a, b = await backend("a", script=script), await backend("b")
    gateway = await proxy(a, b, pool={"scheduler": IN_ORDER, "monitor": NO_POLLS}, timeouts=QUICK)
    reply = await gateway.open_chat(stream=True)
    assert reply.content_type == "text/event-stream"
    await until_heartbeats(reply)
    a.requests[0].reset()
    assert await rest_of(reply) == WHOLE


async def test_heartbeats_come_only_between_events(backend, proxy):
    a = await backend(script=hanging_after_an_event)
    reply = await (await proxy(a, timeouts=QUICK)).open_chat(stream=True)
    await reply.content.readuntil(event())
    await a.requests[0].send(event("!", "stop")[:30])
    await until_heartbeats(reply, 3)
    await a.requests[0].send(event("!", "stop")[30:], DONE)
    await a.requests[0].end_stream()
    assert await rest_of(reply) == event("!", "stop") + DONE


async def test_an_error_status_after_a_heartbeat_becomes_an_error_event(backend, proxy):
    held = Held(replying(400, {"error": {"message": "The prompt is too long."}}))
    reply = await (await proxy(await backend(script=held), timeouts=QUICK)).open_chat(stream=True)
    held.release()
    await reply.content.readuntil(
        b'data: {"error":{"message":"The prompt is too long.","type":"invalid_request'
    )
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.content.read()


async def test_an_unstreamed_reply_gets_no_heartbeats(backend, proxy):
    gateway = await proxy(await backend(script=(held := Held())), timeouts=QUICK)
    asyncio.get_running_loop().call_later(0.4, held.release)
    assert (await (await gateway.chat()).json())["object"] == "chat.completion"


@pytest.mark.parametrize("filler", [b": ping\n\n", b'event: ping\ndata: {"type":"ping"}\n\n'])
async def test_a_back_ends_keep_alives_are_no_progress(backend, proxy, filler):
    async def stuck(received):
        await received.start_stream()
        await received.send(event())
        while True:
            await asyncio.sleep(0.02)
            await received.send(filler)

    tokens = count()
    rising = lambda received: received.reply(  # noqa: E731
        vllm_metrics(extra=f"vllm:generation_tokens_total {next(tokens)}\n")
    )
    gateway = await proxy(await backend(script=stuck, metrics=rising), timeouts={"idle": 0.3})
    reply = await gateway.open_chat(stream=True)
    assert filler in await reply.content.readuntil(b"timeouts.idle (0.3 s) ran out")


@pytest.mark.parametrize(
    ("chosen", "computed_at", "now", "is_cut"),
    [
        ({}, 0, 119, False),
        ({}, 0, 121, True),
        ({}, 129, 130, False),
        ({}, 129, 250, True),
        ({}, 3600, 3601, True),
        ({"idle": 120}, 129, 130, True),
    ],
)
def test_the_default_idle_limit_waits_for_an_engine_that_computes(chosen, computed_at, now, is_cut):
    timeouts = Timeouts(**chosen)
    deadlines = Deadlines(timeouts, streams=True, may_give_way=False)
    deadlines.has_output = True
    [endpoint] = make_pool(None).endpoints
    endpoint.health.progressed(computed_at)
    progress = Progress(
        1, False, now, 0, streams=True, has_output=True, can_start_over=False, can_resume=False
    )
    abort = abort_for(progress, SimpleNamespace(endpoint=endpoint), timeouts, lambda _: False, None)
    assert bool(deadlines.expired(now, 0) or abort) == is_cut


async def test_time_that_the_proxy_lost_cuts_no_stream(backend, serve, tmp_path):
    a = await backend(script=(held := Held()))
    config = write_config(tmp_path / "llmproxy.yaml", timeouts={"idle": 1.5})
    gateway = await serve("--config", config, "--backend", a.url)
    reply = await gateway.open_chat(stream=True)
    gateway.process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(2)
    gateway.process.send_signal(signal.SIGCONT)
    await asyncio.sleep(0.25)
    held.release()
    assert (await reply.read()).endswith(DONE)
