"""Budgets on one proxy."""

import asyncio
import math
from collections import Counter
from time import monotonic

import aiohttp
import anthropic
import openai
import pytest

from llmproxy.tenants.bucket import BUDGETS, Bucket
from llmproxy.tenants.reservation import go_duration
from tests.gateway.wire import Held, abandon, arrived, error_of, hanging, replying, resetting
from tests.support.backend import event, vllm_metrics
from tests.support.proxy import chat_body
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, key, metered, sent_by, until_left, until_running, using


async def test_a_burst_cannot_outrun_the_budget(with_admin, backend):
    server = await backend(script=(held := Held(using(20, 30))))
    gateway = await with_admin(server, auth=auth(tokens_per_day=1000))
    burst = [asyncio.create_task(gateway.chat(headers=TEAM, max_tokens=300)) for _ in range(60)]
    await eventually(lambda: sum(task.done() for task in burst) + len(server.requests) == 60)
    held.release()
    assert Counter(reply.status for reply in await asyncio.gather(*burst)) == {200: 3, 429: 57}
    await until_left(gateway, 850)
    assert await gateway.metric("llmproxy_over_budget_requests_total", key="team", action="reject") == 57


async def test_cached_tokens_are_reported_but_not_charged(with_admin, backend):
    gateway = await with_admin(await backend(script=using(500, 10, 400)), auth=auth(tokens_per_day=1000))
    await gateway.chat(headers=TEAM)
    assert (await metered(gateway))["cached_tokens"] == 400
    await until_left(gateway, 890)


@pytest.mark.parametrize("script", [replying(500), replying(429), resetting], ids=["500", "429", "reset"])
async def test_a_request_that_failed_through_us_costs_nothing(with_admin, backend, script):
    limits = auth(tokens_per_day=1000, requests_per_minute=1)
    gateway = await with_admin(await backend(script=script), auth=limits)
    assert (await gateway.chat(headers=TEAM, max_tokens=500)).status >= 429
    await until_left(gateway, 1000)
    assert await gateway.metric("llmproxy_budget_remaining", budget="requests_per_minute") == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize(
    ("name", "limit", "wait"),
    [("requests_per_minute", 1, 60), ("tokens_per_minute", 100, 60), ("tokens_per_day", 100, 86400)],
)
async def test_a_refusal_names_the_limit_in_the_routes_shape(proxy, backend, path, name, limit, wait):
    gateway = await proxy(await backend(script=using(90, 10)), auth=auth(**{name: limit}))
    first, second = [await gateway.http.post(path, json=chat_body(), headers=TEAM) for _ in range(2)]
    body = await second.json()
    assert (first.status, second.status, body["error"]["type"]) == (200, 429, "rate_limit_error")
    assert name in body["error"]["message"] and ("type" in body) == (path == "/v1/messages")
    assert wait - 15 < int(second.headers["Retry-After"]) <= wait
    assert second.headers.get("x-should-retry") == ("false" if wait > 60 else None)


async def test_the_sdks_raise_at_once_when_the_wait_is_long(proxy, backend):
    gateway = await proxy(await backend(script=using(90, 10)), auth=auth(tokens_per_day=100))
    await gateway.chat(headers=TEAM)
    request = chat_body(max_tokens=50)
    async with asyncio.timeout(20):
        async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="secret-team") as sdk:
            with pytest.raises(anthropic.RateLimitError):
                await sdk.messages.create(**request)
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="secret-team") as sdk:
            with pytest.raises(openai.RateLimitError):
                await sdk.chat.completions.create(**request)
    assert await gateway.metric("llmproxy_over_budget_requests_total") == 2


async def test_a_stream_that_is_cut_pays_for_what_its_client_got(with_admin, backend):
    async def cut(received):
        await received.start_stream()
        await received.send(*[event(" word")] * 30)
        received.close()

    gateway = await with_admin(await backend(script=cut), auth=auth(tokens_per_day=1000))
    with pytest.raises(aiohttp.ClientPayloadError):
        await gateway.chat(headers=TEAM, stream=True)
    await until_left(gateway, 1000 - 30 - (await metered(gateway))["prompt_tokens"])


async def test_a_timeout_costs_nothing_if_the_engine_made_nothing(with_admin, backend):
    counters = vllm_metrics(running=1, extra="vllm:generation_tokens_total 500\n")
    server = await backend(script=hanging, metrics=counters)
    gateway = await with_admin(server, auth=auth(tokens_per_day=1000), timeouts={"reply": "300ms"})
    assert (await gateway.chat(headers=TEAM)).status == 504
    await until_left(gateway, 1000)


@pytest.mark.parametrize(("limit", "least", "most"), [(900, 100, 900), (20, 20, 20)])
async def test_without_counters_the_pace_is_that_of_whole_replies(with_admin, backend, limit, least, most):
    server = await backend(script=using(10, 100))
    gateway = await with_admin(server, auth=auth())
    started = monotonic()
    await gateway.chat(headers=TEAM)
    took = monotonic() - started
    server.script = hanging
    request = asyncio.create_task(gateway.chat(headers=TEAM, max_tokens=limit))
    await arrived(2, server)
    await asyncio.sleep(took * 1.1)
    await abandon(request)
    assert least <= (await metered(gateway, 2))["output_tokens"] - 100 <= most


async def test_a_request_fits_after_its_retry_after(proxy, backend):
    gateway = await proxy(await backend(script=using(6000, 400)), auth=auth(tokens_per_minute=6000))
    await gateway.chat(headers=TEAM, max_tokens=10)
    refused = await gateway.chat(headers=TEAM, max_tokens=10)
    await asyncio.sleep(int(refused.headers["Retry-After"]))
    assert (await gateway.chat(headers=TEAM, max_tokens=10)).status == 200


async def test_a_request_that_can_never_fit_is_told_so(proxy, backend):
    gateway = await proxy(await backend(), auth=auth(tokens_per_minute=100))
    reply = await gateway.chat(headers=TEAM, max_tokens=500)
    assert await error_of(reply) == (429, "request_exceeds_budget")
    assert reply.headers["x-should-retry"] == "false" and "Retry-After" not in reply.headers


@pytest.mark.parametrize("stream", [False, True])
async def test_replies_carry_openais_headers(proxy, backend, stream):
    limits = auth(requests_per_minute=2, tokens_per_day=1000)
    gateway = await proxy(await backend(), auth=limits, cors={"origins": ["*"]})
    reply = await gateway.chat(headers={**TEAM, "Origin": "http://page"}, max_tokens=100, stream=stream)
    told = {name[12:]: value for name, value in reply.headers.items() if name.startswith("x-ratelimit-")}
    assert (told["limit-requests"], told["remaining-requests"], told["reset-requests"]) == ("2", "1", "30s")
    assert told["limit-tokens"] == "1000" and 850 < int(told["remaining-tokens"]) < 900
    exposed = reply.headers["Access-Control-Expose-Headers"].split(", ")
    assert {"x-ratelimit-reset-tokens", "X-LLMProxy-Model", "X-LLMProxy-Pool"} <= set(exposed)


async def test_a_demoted_request_runs_behind_everyone_else(with_admin, backend):
    server = await backend(script=(held := Held()))
    keys = [key("team", requests_per_minute=1, over_limit="demote"), key("other")]
    gateway = await with_admin(server, pool={"max_in_flight": 1}, auth={"keys": keys})
    requests = []
    for number, name in enumerate(("team", "team", "other", "other")):
        requests.append(asyncio.create_task(gateway.chat(name, headers=sent_by(name))))
        await arrived(1, server)
        await gateway.until_metric("llmproxy_queued_requests", number)
    held.release()
    assert {reply.status for reply in await asyncio.gather(*requests)} == {200}
    order = [received.json["messages"][0]["content"] for received in server.requests]
    assert order == ["team", "other", "other", "team"]


async def test_a_client_that_leaves_the_queue_gets_its_reservation_back(with_admin, backend):
    server = await backend(script=Held())
    keys = [key("team", tokens_per_day=1000), key("other")]
    gateway = await with_admin(server, pool={"max_in_flight": 1}, auth={"keys": keys})
    running = await gateway.open_chat(headers=sent_by("other"), stream=True)
    waiting = asyncio.create_task(gateway.chat(headers=TEAM))
    await until_running(gateway, 0, waiting=1)
    waiting.cancel()
    await until_left(gateway, 1000)
    running.close()


async def test_a_reload_keeps_what_was_spent(with_admin, backend):
    gateway = await with_admin(await backend(script=using(200, 100)), auth=auth(tokens_per_day=1000))
    await gateway.chat(headers=TEAM)
    pools = {"default": {"discovery": [{"type": "static", "endpoints": []}]}}
    await gateway.reload(pools=pools, admin={"listen": "127.0.0.1:0"}, auth=auth(tokens_per_day=900))
    await until_left(gateway, 600)


def test_a_bucket_refills_evenly_and_never_beyond_its_limit():
    bucket = Bucket(BUDGETS[1], 600, now=0)
    bucket.owed = 900
    assert math.isclose(bucket.seconds_until(100), 40)
    bucket.refill(40)
    assert math.isclose(bucket.remaining, 100)
    bucket.refill(4000)
    assert bucket.remaining == 600


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.02, "20ms"), (16.2, "17s"), (360, "6m0s"), (3960, "1h6m0s")]
)
def test_times_are_written_as_openai_writes_them(seconds, text):
    assert go_duration(seconds) == text


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        ("/v1/completions", {"max_completion_tokens": 1, "max_tokens": 500}),
        ("/v1/messages", {"max_completion_tokens": 1, "max_tokens": 500}),
        ("/v1/responses", {"max_tokens": 1, "max_output_tokens": 500}),
        ("/v1/chat/completions", {"max_tokens": "500"}),
        ("/v1/chat/completions", {"max_tokens": 500.0}),
    ],
)
async def test_the_limit_that_the_engine_obeys_is_the_one_reserved(proxy, backend, path, limits):
    gateway = await proxy(await backend(), auth=auth(tokens_per_minute=100))
    reply = await gateway.http.post(path, json=chat_body(**limits), headers=TEAM)
    assert reply.status == 429 and "can never fit" in await reply.text()
