"""Every request is counted once, however it ends."""

import asyncio
import json

import aiohttp
import pytest

from llmproxy.protocol.routes import Api
from tests.gateway.wire import IN_ORDER, abandon, arrived, hanging, replying
from tests.support.backend import DONE, event
from tests.support.proxy import chat_body, pool_of
from tests.support.recordings import PATHS, recorded
from tests.tenants.teams import TEAM, auth, metered, usage_rows, using

QUESTION = [{"role": "user", "content": "Tell me a story about a lighthouse keeper. " * 20}]
BODIES = {
    Api.CHAT: {"messages": QUESTION, "max_tokens": 20},
    Api.COMPLETIONS: {"prompt": QUESTION[0]["content"], "max_tokens": 20},
    Api.MESSAGES: {"messages": QUESTION, "max_tokens": 20},
    Api.RESPONSES: {"input": QUESTION, "max_output_tokens": 20},
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", BODIES)
async def test_a_whole_reply_is_counted_on_every_api(with_admin, sim, api, stream, exact):
    gateway = await with_admin(sim, metering={"exact": exact})
    await (await gateway.http.post(PATHS[api], json={"model": "m", "stream": stream, **BODIES[api]})).read()
    counted = await metered(gateway)
    is_estimated = stream and not exact and api in (Api.CHAT, Api.COMPLETIONS)
    assert (counted["output_tokens"], counted["estimated_requests"]) == (20, is_estimated)
    assert counted["prompt_tokens"] == pytest.approx(220, rel=0.15)
    assert await gateway.metric("llmproxy_output_tokens_total") == 20
    assert await gateway.metric("llmproxy_estimated_requests_total") == is_estimated


@pytest.mark.parametrize("server", ["vllm", "llamacpp"])
async def test_a_real_servers_stream_is_estimated_as_it_would_report(with_admin, backend, server):
    reported = recorded(f"{server}/chat_stream_usage").body.split(b"data: ")[-2]
    gateway = await with_admin(await backend(script=recorded(f"{server}/chat_stream")))
    await gateway.chat("Say hello.", stream=True)
    counted = await metered(gateway)
    assert counted["output_tokens"] == json.loads(reported)["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("partial", "reason"),
    [(event(""), "stop"), (b'data: {"choices":[{"delta":{}}]}\n\n', "stop"), (b"", "length")],
    ids=["empty text", "empty delta", "no event"],
)
async def test_tokens_that_are_part_of_a_character_are_counted(with_admin, backend, partial, reason):
    """These are the three ways in which vLLM streams a character of three tokens."""
    stream = (partial * 2 + event("🎉")) * 9 + partial * 2 + event("🎉", reason) + DONE
    gateway = await with_admin(await backend(script=lambda received: received.stream(stream)))
    await gateway.chat(stream=True, max_tokens=30 if reason == "length" else 500)
    assert (await metered(gateway))["output_tokens"] == 30


async def test_an_embedding_is_counted(with_admin, backend):
    gateway = await with_admin(await backend(script=replying(200, {"usage": {"prompt_tokens": 7}})))
    await gateway.http.post("/v1/embeddings", json={"model": "m", "input": "Hi"})
    counted = await metered(gateway)
    assert (counted["prompt_tokens"], counted["output_tokens"], counted["estimated_requests"]) == (7, 0, 0)


@pytest.mark.parametrize("ending", ["abandoned", "cut"])
async def test_a_stream_that_breaks_off_counts_what_it_had(with_admin, backend, ending):
    async def script(received):
        await received.start_stream()
        await received.send(*[event(" word")] * 30)
        await received.hang()

    server = await backend(script=script)
    gateway = await with_admin(server, resume={"enabled": False})
    reply = await gateway.open_chat(stream=True)
    for _ in range(30):
        await reply.content.readuntil(b"\n\n")
    (reply if ending == "abandoned" else server.requests[0]).close()
    counted = await metered(gateway)
    assert (counted["output_tokens"], counted["estimated_requests"]) == (30, 1)
    assert counted["prompt_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_abandoned_before_its_first_token_counts_its_prompt(with_admin, backend, stream):
    gateway = await with_admin(server := await backend(script=hanging))
    request = asyncio.create_task(gateway.chat(QUESTION[0]["content"], stream=stream))
    await arrived(1, server)
    await abandon(request)
    assert list((await metered(gateway)).values()) == [1, pytest.approx(220, rel=0.15), 0, 0, 1]


async def test_a_retried_request_is_counted_once(with_admin, backend):
    servers = await backend("a", script=replying(503)), await backend("b", script=using(11, 5, cached=4))
    gateway = await with_admin(*servers, pool={"scheduler": IN_ORDER})
    await gateway.chat()
    assert list((await metered(gateway)).values()) == [1, 11, 4, 5, 0]


@pytest.mark.parametrize("exact", [False, True])
async def test_a_resumed_stream_is_counted_once_as_if_uncut(with_admin, backend, sim, exact):
    async def cut_after_five_events(received):
        async with aiohttp.request("POST", sim.url + received.target, data=received.body) as reply:
            events = (await reply.read()).split(b"\n\n")
        await received.start_stream()
        await received.send(*(each + b"\n\n" for each in events[:5]))
        received.close()

    body = {"model": "m", **BODIES[Api.CHAT]}
    async with aiohttp.request("POST", sim.url + PATHS[Api.CHAT], json=body) as reply:
        uncut = (await reply.json())["usage"]
    async with aiohttp.request("GET", f"{sim.url}/v1/models") as reply:
        same_weights = (await reply.json())["data"]
    cutting = await backend("a", script=cut_after_five_events, models=same_weights)
    gateway = await with_admin(cutting, sim, pool={"scheduler": IN_ORDER}, metering={"exact": exact})
    stream = await (await gateway.http.post(PATHS[Api.CHAT], json={**body, "stream": True})).read()
    assert stream.endswith(DONE) and b"prompt_tokens" not in stream
    assert [received.target for received in cutting.requests].count(PATHS[Api.CHAT]) == 1
    counted = await metered(gateway)
    assert (counted["requests"], counted["output_tokens"]) == (1, 20)
    assert counted["prompt_tokens"] == pytest.approx(uncut["prompt_tokens"], rel=0 if exact else 0.15)


async def test_a_fallback_is_counted_under_the_model_that_was_asked_for(with_admin, backend):
    pools = {
        "main": pool_of(await backend("a", script=replying(503))),
        "spare": pool_of(await backend("b", models=["small"], script=using(11, 5))),
    }
    models = {"m": {"pool": "main", "fallbacks": [{"name": "small", "pool": "spare"}]}}
    gateway = await with_admin(pools=pools, models=models, auth=auth())
    assert (await gateway.chat(headers=TEAM)).status == 200
    await metered(gateway)
    assert [list(row.values()) for row in await usage_rows(gateway)] == [["team", "m", 1, 11, 0, 5, 0]]


async def test_the_estimate_of_prompts_learns_from_replies_that_report_usage(with_admin, backend):
    async def with_short_tokens(received):
        if received.json.get("stream"):
            return await received.stream(event("Hi", "stop"), DONE)
        return await using(len(received.json["messages"][0]["content"]) // 3 + 40, 1)(received)

    gateway = await with_admin(await backend(script=with_short_tokens))
    for words in (10, 200, 50, 400, 100, 300):
        await gateway.chat("hello " * words)
    before = await metered(gateway, 6)
    await gateway.http.post(PATHS[Api.CHAT], json=chat_body("hello " * 250, stream=True))
    after = await metered(gateway, 7)
    assert after["prompt_tokens"] - before["prompt_tokens"] == pytest.approx(540, rel=0.05)


@pytest.mark.parametrize("limit", ["max_output_tokens", "max_completion_tokens"])
async def test_a_limit_that_the_engine_ignores_does_not_hide_output(with_admin, backend, limit):
    stream = event(" word") * 29 + event(" word", "length") + DONE
    gateway = await with_admin(await backend(script=lambda received: received.stream(stream)))
    await gateway.chat(stream=True, **{limit: 1})
    assert (await metered(gateway))["output_tokens"] == 30
