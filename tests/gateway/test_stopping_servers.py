"""An endpoint that closes its listener but keeps its connections: it is draining, or it has stopped."""

import asyncio
from time import monotonic

import aiohttp
import pytest

from tests.gateway.wire import IN_ORDER, hanging, hanging_after_an_event
from tests.support.backend import DONE, answer, event
from tests.support.waiting import eventually

# Time limits are looked at as often as the shortest of them.
WATCHFUL = {"scheduler": IN_ORDER, "ejection": {"stall": "1s"}, "timeouts": {"commit": "200ms"}}


async def test_a_silent_request_moves_to_a_ready_endpoint(backend, proxy):
    a, b = await backend("a", script=hanging), await backend("b")
    gateway = await proxy(a, b, pool=WATCHFUL)
    served_by = asyncio.create_task(gateway.served_by())
    await eventually(lambda: a.requests)
    a.stop_listening()
    assert await served_by == "b"
    await a.requests[0].closed.wait()


async def test_a_silent_stream_is_cut_with_the_cause(backend, proxy):
    a = await backend("a", script=hanging_after_an_event)
    reply = await (await proxy(a, pool=WATCHFUL)).open_chat(stream=True)
    await reply.content.readuntil(b"\n\n")
    a.stop_listening()
    await reply.content.readuntil(b"stopped listening")
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.content.read()


async def test_a_draining_server_finishes_what_it_has(backend, proxy):
    finished = asyncio.Event()

    async def draining(received):
        if not received.json.get("stream"):
            await finished.wait()
            return await answer(received)
        await received.start_stream()
        for _ in range(50):
            await received.send(event())
            await asyncio.sleep(0.05)
        finished.set()
        await received.send(DONE)
        return await received.end_stream()

    a, b = await backend("a", script=draining), await backend("b")
    gateway = await proxy(a, b, pool=WATCHFUL)
    both = asyncio.gather(gateway.served_by(stream=True), gateway.served_by())
    await eventually(lambda: len(a.requests) == 2)
    a.stop_listening()
    assert await both == ["a", "a"]


async def test_with_nowhere_to_move_a_request_waits_on(backend, proxy):
    a = await backend("a", script=hanging)
    gateway = await proxy(a, pool=WATCHFUL)
    served_by = asyncio.create_task(gateway.served_by())
    await eventually(lambda: a.requests)
    a.stop_listening()
    await eventually(lambda: gateway.endpoint("a").health.has_stopped(monotonic() - 0.5))
    await answer(a.requests[0])
    assert await served_by == "a"
