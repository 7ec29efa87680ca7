"""The other tests rely on these properties of the rig."""

import aiohttp
import pytest

from tests.support.proxy import chat_body
from tests.support.waiting import eventually


async def test_two_servers_say_the_same_words(vllm_pair):
    body = chat_body(
        "[[think]] [[tool]] [[n=5]]", tools=[{"type": "function", "function": {"name": "weather"}}]
    )
    replies = [await (await server.post("/v1/chat/completions", body)).json() for server in vllm_pair]
    first, second = (reply["choices"][0]["message"] for reply in replies)
    assert first["content"] == second["content"]
    assert len(first["reasoning"].split()) == 5
    assert first["tool_calls"][0]["function"]["name"] == "weather"


@pytest.mark.parametrize("events", [0, 3])
async def test_the_relay_cuts_after_the_events_asked_for(vllm, relay, events):
    cutting = await relay(vllm)
    cutting.cut_after(events)
    received = b""
    body = chat_body("[[n=200]]", stream=True)
    async with aiohttp.request("POST", f"{cutting.url}/v1/chat/completions", json=body) as reply:
        with pytest.raises(aiohttp.ClientPayloadError):
            async for data in reply.content.iter_any():
                received += data
    assert (received.count(b"\n\n"), cutting.cuts) == (events, 1)


async def test_a_server_exits_when_its_engine_is_killed(start_vllm):
    server = await start_vllm()
    server.engine.kill()
    await eventually(lambda: not server.alive, timeout=60)
