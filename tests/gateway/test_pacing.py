"""Reading streams in rounds loses nothing, and ends when the core has room."""

import asyncio
import json

import pytest

from llmproxy.relay import pacing
from tests.support.backend import DONE, event
from tests.support.waiting import eventually

STREAMS = 8


@pytest.mark.one_relay
async def test_paced_streams_arrive_whole_and_pacing_ends(backend, proxy, monkeypatch):
    monkeypatch.setattr(pacing, "GROUP", 2)
    finish = asyncio.Event()
    quiet = asyncio.Event()
    sent = {}

    async def script(received):
        words = sent[received.json["user"]] = []
        await received.start_stream()
        while not quiet.is_set():
            words.append(str(len(words)))
            await received.send(event(words[-1]))
            await asyncio.sleep(0)
        await finish.wait()
        await received.send(event("", "stop"), DONE)
        await received.end_stream()

    gateway = await proxy(await backend(script=script))
    pacer = gateway.relay.resources.pacer
    monkeypatch.setattr(pacing, "_LONG_TURN", 0)  # Every turn now looks like that of a full core.
    replies = [await gateway.open_chat(stream=True, user=str(number)) for number in range(STREAMS)]
    bodies = asyncio.gather(*(reply.read() for reply in replies))
    await eventually(lambda: pacer.is_pacing)
    monkeypatch.setattr(pacing, "_LONG_TURN", 60)
    quiet.set()
    await eventually(lambda: not pacer.is_pacing)
    finish.set()
    for number, body in enumerate(await bodies):
        *events, _, done = body.removesuffix(b"\n\n").split(b"\n\n")
        words = [json.loads(each[6:])["choices"][0]["delta"]["content"] for each in events]
        assert (words, done) == (sent[str(number)], DONE.strip())
