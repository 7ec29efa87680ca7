"""A stream that is cut and resumed is, to its client, the stream that was never cut."""

import asyncio
import json

import anthropic
import openai
import pytest

from llmproxy.protocol.routes import Api
from llmproxy.sim.tokens import TOKEN_BYTES
from tests.resume.streams import QUESTION, ask, body_for, canonical, split_events, text_of
from tests.support.backend import DONE, event
from tests.support.proxy import pool_of
from tests.support.recordings import PATHS

ENGINE_ERROR = b'data: {"error":{"message":"EngineCore died","type":"InternalServerError","code":500}}\n\n'
# This many events of each API leave its stream in the middle of the text.
MID_TEXT = {Api.CHAT: "e3", Api.COMPLETIONS: "e3", Api.MESSAGES: "e4", Api.RESPONSES: "e6"}


@pytest.mark.parametrize("api", PATHS)
async def test_a_reply_is_cut_at_every_byte(cutting, api):
    gateway, relay = await cutting(log={"access": False}, retries={"budget": 1})
    body = body_for(api, tokens=3)
    uncut = await relay.uncut(api, body)
    expected = canonical(uncut)

    async def check(offsets):
        for offset in offsets:
            got = await ask(gateway, api, body, f"b{offset}")
            assert (got.is_cut, canonical(got.stream)) == (False, expected), offset

    await asyncio.gather(*(check(range(first, len(uncut) + 1, 8)) for first in range(8)))
    assert await gateway.metric("llmproxy_resumes_total", result="resumed") > 100


@pytest.mark.parametrize("takes_ids", [False, True])
@pytest.mark.parametrize("api", PATHS)
async def test_a_second_cut_is_resumed_and_a_third_is_not(cutting, api, takes_ids):
    gateway, relay = await cutting(engine={"enable_prompt_token_ids": takes_ids})
    body, cut = body_for(api, tokens=16), MID_TEXT[api]
    got = await ask(gateway, api, body, f"{cut} {cut}")
    assert (canonical(got.stream), got.is_cut) == (canonical(await relay.uncut(api, body)), False)
    got = await ask(gateway, api, body, f"{cut} {cut} {cut}")
    assert got.is_cut and b"The back end failed" in split_events(got.stream)[-1]
    await gateway.until_metric("llmproxy_resumes_total", 1, result="attempts")


async def reset(received):
    await asyncio.sleep(0.05)  # A reset would otherwise destroy what has not been read.
    received.reset()


async def tear(received):
    await received.send(event()[:-20])
    await received.end_stream()


def ending_in(*events):
    async def end(received):
        await received.send(*events)
        await received.end_stream()

    return end


ENDINGS = {
    "reset": reset,
    "torn event": tear,
    "abort": ending_in(event("", "abort"), DONE),
    "error event": ending_in(ENGINE_ERROR, DONE),
    "proper end with no finish": lambda received: received.end_stream(),
    "silence": lambda received: received.hang(),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_every_kind_of_cut_is_resumed(cutting, ending):
    gateway, relay = await cutting(timeouts={"idle": 0.3 if ending == "silence" else 60})
    relay.ending = ENDINGS[ending]
    body = body_for(Api.CHAT)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert (canonical(got.stream), got.is_cut) == (canonical(await relay.uncut(Api.CHAT, body)), False)


async def test_a_frozen_server_loses_its_streams_long_before_they_are_idle(cutting):
    monitor = {"health": "50ms", "timeout": "200ms"}
    gateway, relay = await cutting(pool={"ejection": {"stall": "500ms"}, "monitor": monitor})

    async def freeze(received):
        frozen = relay.backends[0]
        frozen.health = frozen.metrics = frozen.models = ENDINGS["silence"]
        await received.hang()

    relay.ending = freeze
    body = body_for(Api.CHAT)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert canonical(got.stream) == canonical(await relay.uncut(Api.CHAT, body))


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Api.CHAT, {"stream_options": None}),
        (Api.CHAT, {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
        (Api.CHAT, {"max_tokens": None}),
        (Api.CHAT, {"max_tokens": None, "max_completion_tokens": 9}),
        (Api.CHAT, {"reasoning_effort": "low"}),
        (Api.CHAT, {"tools": [{"type": "function", "function": {"name": "look"}}]}),
        (Api.CHAT, {"seed": 1, "temperature": 0}),
        (Api.CHAT, {"stop": ["END"]}),
        (Api.COMPLETIONS, {"stop": "END"}),
        (Api.COMPLETIONS, {"max_tokens": None}),
        (Api.COMPLETIONS, {"prompt": ["Once upon a time"]}),
        (Api.MESSAGES, {"system": "Be brief."}),
        (Api.MESSAGES, {"stop_sequences": ["END"]}),
        (Api.RESPONSES, {"input": "Tell me a story.", "instructions": "Be brief."}),
    ],
)
async def test_limits_and_usage_span_the_cut(cutting, api, fields):
    gateway, relay = await cutting(engine={"add_bos": True})
    body = body_for(api, **fields)
    got = await ask(gateway, api, body, MID_TEXT[api])
    assert canonical(got.stream) == canonical(await relay.uncut(api, body))


async def test_the_first_attempt_is_untouched_both_ways(cutting):
    gateway, relay = await cutting()
    body = body_for(Api.CHAT)
    got = await ask(gateway, Api.CHAT, body, "e4")
    assert relay.backends[0].requests[0].body == json.dumps(body).encode()
    assert split_events(got.stream)[:4] == split_events(await relay.uncut(Api.CHAT, body))[:4]


@pytest.mark.parametrize("api", [Api.CHAT, Api.MESSAGES, Api.RESPONSES])
async def test_all_that_reaches_an_engine_has_the_salt(cutting, api):
    gateway, relay = await cutting()
    assert not (await ask(gateway, api, body_for(api, cache_salt="pepper"), MID_TEXT[api])).is_cut
    computed = [each.json for each in relay.backends[1].requests if each.target.startswith("/v1/")]
    assert [each["cache_salt"] for each in computed] == ["pepper"] * 4


async def test_the_session_follows_its_stream(cutting):
    gateway, _ = await cutting(pool={"scheduler": "balanced"})
    first = await gateway.served_by(session="s")
    await ask(gateway, Api.CHAT, body_for(Api.CHAT), "e4", {"Session-ID": "s"})
    assert await gateway.served_by(session="s") != first


async def test_the_sdks_see_one_reply(cutting):
    gateway, relay = await cutting()
    expected = text_of(await relay.uncut(Api.CHAT, body_for(Api.CHAT, tokens=12)))
    options = {"api_key": "unused", "max_retries": 0, "default_headers": {"X-Cuts": "e7"}}
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", **options) as client:
        async with client.chat.completions.stream(model="m", messages=QUESTION, max_tokens=12) as stream:
            async for _ in stream:
                pass
            assert stream.current_completion_snapshot.choices[0].message.content == expected
        async with client.responses.stream(model="m", input=QUESTION, max_output_tokens=12) as stream:
            response = [event async for event in stream][-1].response
        assert (response.output_text, response.usage.output_tokens) == (expected, 12)
    async with (
        anthropic.AsyncAnthropic(base_url=gateway.url, **options) as client,
        client.messages.stream(model="m", messages=QUESTION, max_tokens=12) as stream,
    ):
        message = await stream.get_final_message()
    assert ([block.text for block in message.content], message.usage.output_tokens) == ([expected], 12)
    assert await gateway.metric("llmproxy_resumes_total", result="resumed") == 3


@pytest.mark.parametrize("on_sigterm", ["abort", "kill"])
async def test_the_streams_of_a_lost_server_spread_over_its_peers(sim, proxy, on_sigterm):
    slow = {"speed": 0.1, "on_sigterm": on_sigterm, "max_num_batched_tokens": 8192}
    lost, peers = (
        await sim("lost", **slow),
        [await sim(name, speed=1, tokens_per_event=50) for name in "abcd"],
    )
    gateway = await proxy(lost)
    opening = [gateway.open_chat(f"{number} Hi", stream=True, max_tokens=300) for number in range(200)]
    replies = await asyncio.gather(*opening)
    await gateway.reload(pools={"default": pool_of(lost, *peers)})
    await lost.close()
    texts = [text_of(await reply.read()) for reply in replies]
    assert {len(text) for text in texts} == {300 * TOKEN_BYTES}
    taken = [await gateway.metric("llmproxy_requests_total", endpoint=name) for name in "abcd"]
    assert sum(taken) == 200 and max(taken) <= 100
