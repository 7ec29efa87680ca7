"""Each client gets a heartbeat that it counts, and that its stream helpers put up with."""

import asyncio
import json

import anthropic
import openai
import pytest

from llmproxy.protocol.heartbeats import HEARTBEAT, KEEPALIVE, PING
from llmproxy.sim.server import SimServer, SimSettings
from tests.support.proxy import Client, chat_body

QUICK = {"commit": 0.05}
CODEX = {"originator": "codex_cli_rs"}


@pytest.fixture
async def slow(backend, proxy):
    """A gateway whose server is silent for some heartbeats before a stream's first and last events."""
    sim = SimServer(SimSettings(model="m", speed=1000))
    direct = Client(await sim.start())

    async def script(received):
        reply = await direct.http.post(received.target, json=received.json)
        *first, last, _ = (await reply.read()).split(b"\n\n")
        await received.start_stream()
        for events in (first, [last]):
            await asyncio.sleep(0.35)
            await received.send(*(each + b"\n\n" for each in events))
        await received.end_stream()

    yield await proxy(await backend(script=script), timeouts=QUICK)
    await direct.http.close()
    await sim.close()


async def test_openais_stream_helpers_take_heartbeats(slow):
    async with openai.AsyncOpenAI(base_url=f"{slow.url}/v1", api_key="k", default_headers=CODEX) as client:
        async with client.responses.stream(model="m", input="Hi") as stream:
            assert (await stream.get_final_response()).output_text
        async with client.chat.completions.stream(**chat_body()) as stream:
            assert (await stream.get_final_completion()).choices[0].message.content
        chunks = await client.completions.create(model="m", prompt="Hi", stream=True)
        assert "".join([chunk.choices[0].text async for chunk in chunks])


async def test_anthropics_stream_helper_takes_heartbeats(slow):
    client = anthropic.AsyncAnthropic(base_url=slow.url, api_key="k")
    async with client, client.messages.stream(**chat_body(max_tokens=5)) as stream:
        assert (await stream.get_final_message()).content[0].text


@pytest.mark.parametrize(
    ("path", "headers", "heartbeat"),
    [
        ("/v1/responses", CODEX, KEEPALIVE),
        ("/v1/responses", {"User-Agent": "codex_exec/0.177.4"}, KEEPALIVE),
        ("/v1/responses", {}, HEARTBEAT),
        ("/v1/messages", {}, PING),
        ("/v1/chat/completions", CODEX, HEARTBEAT),
    ],
    ids=["originator", "user agent", "responses", "messages", "chat"],
)
async def test_a_heartbeat_comes_before_the_first_event_and_between_later_ones(
    slow, path, headers, heartbeat
):
    body = chat_body(input="Hi", max_tokens=5, stream=True)
    stream = await (await slow.http.post(path, json=body, headers=headers)).read()
    assert stream.startswith(heartbeat)
    assert heartbeat in stream.lstrip().partition(b'"model"')[2]
    if path == "/v1/responses":
        lines = [
            line[5:] for line in stream.replace(heartbeat, b"").splitlines() if line.startswith(b"data:")
        ]
        assert [json.loads(line)["sequence_number"] for line in lines] == list(range(len(lines)))


async def test_a_servers_comments_do_not_stand_in_for_events(backend, proxy):
    async def commenting(received):
        await received.start_stream()
        while True:
            await received.send(b": ping\n\n")
            await asyncio.sleep(0.02)

    gateway = await proxy(await backend(script=commenting))
    reply = await gateway.http.post("/v1/responses", json={"model": "m", "stream": True}, headers=CODEX)
    assert (await reply.content.readuntil(KEEPALIVE)).startswith(b": ping")
