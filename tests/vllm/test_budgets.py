"""What a key is charged, against what real vLLM's own counters say that it made."""

import asyncio

import openai
import pytest

from tests.admin.conftest import with_admin  # noqa: F401
from tests.gateway.wire import abandon
from tests.support.proxy import chat_body
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, key, metered, sent_by, usage_rows

LONG = "[[n=1500]]"
SLOTS = 4
DAILY = 100_000
MADE = "vllm:generation_tokens_total"
# These tests keep the default interval, since what happens between two scrapes is part of the estimate.
POLLS = {"monitor": {}}


@pytest.fixture(scope="module")
def engine(installation):
    env = {"DRY_STEP_MS": "8", "DRY_TOKEN_US": "1000", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    server = installation.launch("metered", "--max-num-seqs", SLOTS, env=env).wait()
    yield server
    server.kill()


async def until_gauge(engine, name, value):
    async def reached():
        return await engine.metric(f"vllm:num_requests_{name}") == value

    await eventually(reached, timeout=30, what=f"{value} {name}")


async def until_made(engine, total):
    async def reached():
        await asyncio.sleep(0.05)
        return await engine.metric(MADE) >= total

    await eventually(reached, timeout=30, what=f"{total} tokens")


async def made_since(engine, before):
    await until_gauge(engine, "running", 0)
    return await engine.metric(MADE) - before


def within_a_third(tokens):
    return pytest.approx(tokens, rel=1 / 3)


@pytest.mark.parametrize(("requests", "n"), [(1, 1), (4, 1), (1, 3), (8, 1), (1, 8)])
async def test_abandoned_requests_pay_for_what_the_engine_made(with_admin, engine, requests, n):  # noqa: F811
    """They are the gateway's first. Of eight sequences, four wait in the engine's queue."""
    gateway = await with_admin(
        engine, pool={**POLLS, "hold": {"enabled": False}}, auth=auth(tokens_per_day=DAILY)
    )
    before = await engine.metric(MADE)
    running = [asyncio.create_task(gateway.chat(f"{LONG} {i}", headers=TEAM, n=n)) for i in range(requests)]
    await until_made(engine, before + 120 * min(requests * n, SLOTS))
    await asyncio.gather(*map(abandon, running))
    made, counted = await made_since(engine, before), await metered(gateway, requests)
    assert counted["output_tokens"] == within_a_third(made)
    left = await gateway.metric("llmproxy_budget_remaining", budget="tokens_per_day")
    assert DAILY - left > made / 2


async def test_a_request_that_only_waited_behind_others_pays_nothing(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, pool={**POLLS, "hold": {"enabled": False}}, auth=auth())
    others = asyncio.create_task(engine.post("/v1/chat/completions", chat_body(LONG, n=SLOTS)))
    await until_gauge(engine, "running", SLOTS)
    waiting = asyncio.create_task(gateway.chat(LONG, headers=TEAM))
    await until_gauge(engine, "waiting", 1)
    await until_made(engine, await engine.metric(MADE) + 150 * SLOTS)
    await abandon(waiting)
    await abandon(others)
    await until_gauge(engine, "running", 0)
    counted = await metered(gateway)
    assert (counted["prompt_tokens"], counted["output_tokens"]) == (0, 0)


async def test_a_request_that_waited_pays_only_from_its_start(with_admin, engine):  # noqa: F811
    keys = [key("first"), key("second")]
    gateway = await with_admin(engine, pool={**POLLS, "hold": {"enabled": False}}, auth={"keys": keys})
    before = await engine.metric(MADE)
    first = asyncio.create_task(gateway.chat(LONG, headers=sent_by("first"), n=SLOTS, max_tokens=200))
    await until_gauge(engine, "running", SLOTS)
    second = asyncio.create_task(gateway.chat(LONG, headers=sent_by("second")))
    await first
    await until_made(engine, before + 200 * SLOTS + 200)
    await abandon(second)
    made = await made_since(engine, before) - 200 * SLOTS
    await metered(gateway, 2)
    output = {row["key"]: row["output_tokens"] for row in await usage_rows(gateway)}
    assert output == {"first": 200 * SLOTS, "second": within_a_third(made)}


async def test_a_request_that_is_abandoned_in_its_prefill_pays_only_for_its_prompt(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, pool=POLLS, auth=auth())
    await gateway.chat("[[n=40]]", headers=TEAM)  # The pace is now known.
    earlier = await metered(gateway)
    before = await engine.metric(MADE)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(gateway.chat("river stone " * 1000 + LONG, headers=TEAM), 1.2)
    assert await engine.metric(MADE) == before
    counted = await metered(gateway, 2)
    assert counted["output_tokens"] == earlier["output_tokens"]
    assert counted["prompt_tokens"] > 1500
    await engine.post("/v1/chat/completions", chat_body("[[n=1]]"))  # It waits for the prefill to end.


async def test_a_request_that_times_out_pays_for_what_the_engine_made(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, pool=POLLS, auth=auth(), timeouts={"reply": "1500ms"})
    before = await engine.metric(MADE)
    assert (await gateway.chat(LONG, headers=TEAM)).status == 504
    made = await made_since(engine, before)
    assert (await metered(gateway))["output_tokens"] == within_a_third(made)


async def test_an_abandoned_stream_pays_for_output_that_was_withheld(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, pool=POLLS, auth=auth())
    before = await engine.metric(MADE)
    hidden = gateway.chat(f"[[think]] {LONG}", headers=TEAM, stream=True, include_reasoning=False)
    stream = asyncio.create_task(hidden)
    await until_made(engine, before + 150)
    await abandon(stream)
    made = await made_since(engine, before)
    assert (await metered(gateway))["output_tokens"] == within_a_third(made)


async def test_a_whole_stream_pays_exactly_for_hidden_reasoning_and_a_tool_call(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, auth=auth())
    before = await engine.metric(MADE)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    options = {"stream": True, "include_reasoning": False, "tools": tools}
    reply = await gateway.chat("[[think]] [[tool]] [[n=10]]", headers=TEAM, **options)
    assert "prompt_tokens" not in await reply.text()
    assert (await metered(gateway))["output_tokens"] == await made_since(engine, before)


@pytest.fixture
async def background(with_admin, engine):  # noqa: F811
    gateway = await with_admin(engine, pool=POLLS, auth=auth(tokens_per_day=40_000, max_concurrent=1))
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="secret-team") as sdk:
        yield gateway, sdk.responses


@pytest.mark.parametrize("client", ["never returns", "retrieves", "streams", "leaves its stream"])
async def test_a_background_response_pays_once_for_what_it_used(background, engine, client):
    gateway, responses = background
    before = await engine.metric(MADE)
    request = {"model": "m", "input": "[[n=30]]", "background": True, "max_output_tokens": 3000}
    if "stream" in client:
        async with await responses.create(**request, stream=True) as events:
            async for _ in events:
                if client == "leaves its stream":
                    break
    else:
        response = await responses.create(**request)
        while client == "retrieves" and response.status != "completed":
            response = await responses.retrieve(response.id)
    counted = await metered(gateway)
    assert (counted["requests"], counted["estimated_requests"]) == (1, 0)
    assert counted["output_tokens"] == await made_since(engine, before)
    used = counted["prompt_tokens"] - counted["cached_tokens"] + counted["output_tokens"]
    left = await gateway.metric("llmproxy_budget_remaining", budget="tokens_per_day")
    assert 40_000 - used <= left < 40_000 - used + 10


async def test_a_cancelled_background_response_pays_for_what_it_had_made(background, engine):
    gateway, responses = background
    before = await engine.metric(MADE)
    response = await responses.create(model="m", input=LONG, background=True, max_output_tokens=3000)
    await until_made(engine, before + 150)
    await responses.cancel(response.id)
    made = await made_since(engine, before)
    assert (await metered(gateway))["output_tokens"] == within_a_third(made)
