"""Another model takes a request that the one it asked for cannot serve."""

import asyncio
from collections import Counter

import aiohttp
import pytest

from tests.gateway.wire import Held, arrived, error_of, hanging, hanging_after_an_event, replying, until_state
from tests.support.backend import DONE, event
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

SMALL = {"name": "small", "pool": "spare"}


@pytest.fixture
async def fleet(backend, proxy):
    async def start(*fallbacks, pool=None, script=None, **config):
        main = await backend("main", **({"script": script} if script else {}))
        spare = await backend("spare", models=("small",))
        pools = {"main": pool_of(main, **(pool or {})), "spare": pool_of(spare)}
        models = {"m": {"pool": "main", "fallbacks": list(fallbacks or [SMALL])}}
        return await proxy(pools=pools, models=models, **config), main, spare

    return start


def who_answered(reply):
    return reply.status, *(reply.headers[f"X-LLMProxy-{name}"] for name in ("Model", "Pool", "Endpoint"))


async def test_a_model_that_can_serve_does(fleet):
    gateway, _, spare = await fleet()
    assert (who_answered(await gateway.chat()), spare.requests) == ((200, "m", "main", "main"), [])


@pytest.mark.parametrize("stream", [False, True])
async def test_the_fallback_serves_when_no_endpoint_can(fleet, stream):
    gateway, main, spare = await fleet()
    await main.stop()
    await until_state(gateway, "main", "ejected")
    assert who_answered(await gateway.chat(stream=stream)) == (200, "small", "spare", "spare")
    assert spare.requests[0].json["model"] == "small"
    await gateway.until_metric("llmproxy_fallbacks_total", 1, model="m", target="small")


@pytest.mark.parametrize("status", [429, 500, 502, 503])
async def test_the_fallback_serves_after_a_failure_before_the_first_token(fleet, status):
    gateway, _, _ = await fleet(script=replying(status))
    assert who_answered(await gateway.chat()) == (200, "small", "spare", "spare")


async def test_a_clients_mistake_is_not_tried_on_another_model(fleet):
    gateway, _, spare = await fleet(script=replying(400))
    assert ((await gateway.chat()).status, spare.requests) == (400, [])


async def test_the_fallback_serves_after_a_wait_in_the_queue(fleet):
    held = Held()
    gateway, main, _ = await fleet(SMALL | {"after": "200ms"}, pool={"max_in_flight": 1}, script=held)
    first = asyncio.create_task(gateway.served_by())
    await arrived(1, main)
    assert await gateway.served_by() == "spare"
    held.release()
    assert (await first, len(main.requests)) == ("main", 1)


async def test_the_fallback_serves_a_stream_whose_first_token_is_late(fleet):
    gateway, main, _ = await fleet(SMALL | {"after": "200ms"}, script=hanging)
    assert await gateway.served_by(stream=True) == "spare"
    await main.requests[0].closed.wait()
    assert await gateway.metric("llmproxy_ejections_total") == 0


async def test_fallbacks_are_tried_in_order_and_the_last_error_is_passed_on(fleet):
    gateway, _, spare = await fleet(SMALL, {"name": "small", "pool": "spare"}, script=replying(500))
    spare.script = replying(429, {"error": {"code": "slow_down"}})
    assert await error_of(await gateway.chat()) == (429, "slow_down")
    assert len(spare.requests) == 2


async def test_a_slow_model_is_not_left_for_a_fallback_that_is_down(fleet):
    held = Held()
    gateway, main, spare = await fleet(SMALL | {"after": "100ms"}, pool={"max_in_flight": 1}, script=held)
    await spare.stop()
    await until_state(gateway, "spare", "ejected")
    running_and_queued = asyncio.gather(*(gateway.served_by(stream=True) for _ in range(2)))
    await arrived(1, main)
    await asyncio.sleep(0.5)
    held.release()
    assert await running_and_queued == ["main", "main"]


async def test_a_misspelt_fallback_does_not_hide_the_real_error(fleet):
    gateway, _, _ = await fleet(
        {"name": "smal", "pool": "spare"}, script=replying(429, {"error": {"code": "own"}})
    )
    assert await error_of(await gateway.chat()) == (429, "own")


async def test_a_head_that_goes_out_early_names_no_model_that_may_be_replaced(fleet):
    async def ping_and_hang(received):
        await received.start_stream()
        await received.send(b": ping\n\n")
        await received.hang()

    gateway, _, spare = await fleet(SMALL | {"after": "1s"}, script=ping_and_hang)
    reply = await gateway.chat(stream=True)
    assert (reply.headers.get("X-LLMProxy-Model", "small"), len(spare.requests)) == ("small", 1)


async def test_a_response_of_a_fallback_is_continued_there(fleet):
    gateway, main, spare = await fleet(script=replying(503))
    spare.script = replying(200, {"id": "resp_1", "status": "completed"})
    await gateway.http.post("/v1/responses", json={"model": "m", "input": "Hi"})
    main.requests.clear()
    follow_up = {"model": "m", "input": "More", "previous_response_id": "resp_1"}
    assert (await gateway.http.post("/v1/responses", json=follow_up)).status == 200
    assert (main.requests, spare.requests[1].json["model"]) == ([], "small")


async def test_a_service_that_refuses_our_key_is_passed_by_and_never_quoted(backend, proxy):
    refusing = replying(401, {"error": {"message": "Incorrect API key: their-k..."}})
    main, theirs = await backend("main", script=replying(503)), await backend("theirs", script=refusing)
    pools = {"main": pool_of(main), "provider": pool_of(theirs, external=True, api_key="their-key")}
    pools["spare"] = pool_of(await backend("spare", models=("small",)))
    provider = {"name": "their-model", "pool": "provider"}
    models = {
        "m": {"pool": "main", "fallbacks": [provider, SMALL]},
        "last": {"targets": [{"name": "m", "pool": "main"}], "fallbacks": [provider]},
    }
    gateway = await proxy(pools=pools, models=models)
    assert await gateway.served_by() == "spare"
    assert await error_of(await gateway.chat(model="last")) == (502, "upstream_unauthorized")


async def test_a_key_gets_only_the_fallbacks_that_it_may_use(fleet):
    keys = [{"name": "all", "key": "k1"}, {"name": "one", "key": "k2", "models": ["m"]}]
    gateway, _, spare = await fleet(script=replying(500), auth={"keys": keys})
    assert ((await gateway.chat(headers={"Authorization": "Bearer k2"})).status, spare.requests) == (500, [])
    assert await gateway.served_by(headers={"Authorization": "Bearer k1"}) == "spare"


async def test_a_stream_is_never_continued_by_a_fallback(fleet):
    gateway, main, spare = await fleet(script=hanging_after_an_event)
    reply = await gateway.open_chat(stream=True)
    await reply.content.readuntil(event())
    await main.stop()
    with pytest.raises(aiohttp.ClientPayloadError):
        assert DONE not in await reply.content.read()
    assert spare.requests == []


async def test_someone_elses_service_gets_its_own_key_and_nothing_private(backend, proxy):
    main, theirs = await backend("main", script=replying(503)), await backend("theirs", api_key="their-key")
    pools = {"main": pool_of(main), "provider": pool_of(theirs, external=True, api_key="their-key")}
    models = {"m": {"fallbacks": [{"name": "their-model", "pool": "provider"}]}}
    gateway = await proxy(pools=pools, models=models, auth={"keys": [{"name": "team", "key": "ours"}]})
    ours = {"Authorization": "Bearer ours"}
    private = {"Cookie": "a=b", "X-Topology-Key": "zone=a", "Traceparent": "00-1-2-01", "X-Team": "x"}
    assert await gateway.served_by(session="s", headers=ours | private) == "theirs"
    [received] = theirs.requests
    assert received.json["model"] == "their-model"
    assert {name.lower() for name in received.headers} == {
        *("host", "authorization", "content-length", "content-type"),
        *("accept", "accept-encoding", "user-agent", "via"),
    }
    listed = await (await gateway.http.get("/v1/models", headers=ours)).json()
    assert ([entry["id"] for entry in listed["data"]], theirs.polls) == (["m"], [])


@pytest.fixture
async def split(backend, proxy):
    stable, canary = await backend("stable", models=("v1",)), await backend("canary", models=("v2",))
    targets = [{"name": "v1", "pool": "stable", "weight": 1}, {"name": "v2", "pool": "canary", "weight": 1}]
    pools = {"stable": pool_of(stable), "canary": pool_of(canary, ejection={"backoff": "50ms"})}
    return await proxy(pools=pools, models={"m": {"targets": targets}}), canary


async def test_a_target_that_cannot_serve_loses_its_share_until_it_is_back(split):
    gateway, canary = split
    await canary.stop()  # The first requests come before any probe has noticed.
    assert {await gateway.served_by(f"Question {number}") for number in range(40)} == {"stable"}
    await canary.start()
    await until_state(gateway, "canary", "ready")

    async def has_rested_and_has_its_share():
        return Counter([await gateway.served_by(f"Question {number}") for number in range(40)])["canary"] > 8

    await eventually(has_rested_and_has_its_share)


async def test_a_busy_target_is_stood_in_for_and_a_faulty_one_is_not(split):
    gateway, canary = split
    canary.script = replying(503)
    assert {await gateway.served_by(f"Question {number}") for number in range(20)} == {"stable"}
    canary.script = replying(500)

    async def has_rested_and_fails():
        return {(await gateway.chat(f"Question {number}")).status for number in range(20)} == {200, 500}

    await eventually(has_rested_and_fails)


async def test_a_conversation_with_no_session_keeps_its_target(split):
    gateway, _ = split
    targets = []
    for number in range(12):
        messages = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Topic {number}"},
        ]
        served = set()
        for turn in range(5):
            served.add(await gateway.served_by(messages=messages))
            messages += [
                {"role": "assistant", "content": "Yes."},
                {"role": "user", "content": f"And {turn}?"},
            ]
        [target] = served
        targets.append(target)
    assert set(targets) == {"stable", "canary"}
