"""A server with the wrong key or path gets no traffic while another can serve, and no other is marked."""

import asyncio
from collections import Counter

import pytest

from llmproxy.fleet import access
from llmproxy.fleet.problems import is_misconfigured, problems_of
from tests.gateway.wire import IN_ORDER, replying, until_state
from tests.support.backend import answer, vllm_metrics
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

BARE = {"health": 404, "models": 404, "metrics": 404}
NOT_FOUND = replying(404, {"detail": "Not Found"})
IN_TURN = {"scheduler": "round-robin"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def problems(gateway, name):
    return " ".join(problems_of(gateway.endpoint(name)))


async def servers(gateway, count=12, **options):
    """Every request must succeed."""
    asked = (gateway.served_by(str(number), stream=number % 2 == 0, **options) for number in range(count))
    return Counter(await asyncio.gather(*asked))


async def until_served_by(gateway, name, **options):
    async def is_served():
        return name in await servers(gateway, 2, **options)

    await eventually(is_served)


@pytest.fixture
def quick_trials(monkeypatch):
    monkeypatch.setattr(access, "TRIAL_INTERVAL", 0.1)


@pytest.mark.parametrize(
    ("options", "pool", "words"),
    [
        ({"api_key": "other"}, {"api_key": "ours"}, "refuses the pool's API key"),
        ({"api_key": "other"}, {}, "wants an API key, and the pool has none"),
        ({"models": 403, "script": replying(403)}, {"api_key": "ours"}, "refuses the pool's API key"),
        ({**BARE, "script": NOT_FOUND}, {}, "the path in its URL is probably wrong"),
    ],
    ids=["wrong key", "no key", "forbidden", "wrong path"],
)
async def test_it_gets_nothing_is_named_and_recovers_once_fixed(backend, with_admin, options, pool, words):
    a, b = await backend("a", **options), await backend("b")
    gateway = await with_admin(a, b, pool={**IN_TURN, **pool})
    assert (await servers(gateway, 80), a.requests) == ({"b": 80}, [])
    wrong, sound = (await (await gateway.admin.get("/api/endpoints")).json())["endpoints"]
    assert [words in problem for problem in wrong["problems"]] == [True]
    assert (wrong["misconfigured"], sound["misconfigured"], sound["problems"]) == (True, False, [])
    await eventually(lambda: gateway.log.count(words) == 1)

    a.api_key, a.health, a.models, a.metrics, a.script = None, 200, ["m"], vllm_metrics(), answer
    await until_served_by(gateway, "a")
    await eventually(lambda: not is_misconfigured(gateway.endpoint("a")))


async def test_llamacpp_shows_a_wrong_key_only_on_its_metrics(backend, proxy):
    llamacpp = await backend("a", models=[{"id": "m", "owned_by": "llamacpp"}], metrics=401)
    guarded_metrics = await backend("b", metrics=401)
    gateway = await proxy(llamacpp, guarded_metrics, await backend("c"), pool={**IN_TURN, "api_key": "ours"})
    assert set(await servers(gateway)) == {"b", "c"}
    assert "authentication failed on /metrics" in problems(gateway, "a")


async def test_it_is_used_when_no_other_can_serve(backend, proxy):
    a, b = await backend("a", **BARE), await backend("b")
    gateway = await proxy(a, b)
    assert set(await servers(gateway)) == {"b"}
    await b.stop()
    await until_state(gateway, "b", "ejected")
    assert set(await servers(gateway)) == {"a"}
    await eventually(lambda: "takes it to serve any model" in problems(gateway, "a"))
    assert "probably wrong" not in problems(gateway, "a")


@pytest.mark.parametrize("options", [BARE, {"api_key": "theirs"}], ids=["no pages", "clients' keys"])
async def test_servers_that_are_all_alike_share_the_traffic(backend, proxy, options):
    gateway = await proxy(await backend("a", **options), await backend("b", **options), pool=IN_TURN)
    served = [await gateway.served_by(headers=bearer("theirs")) for _ in range(6)]
    assert Counter(served) == {"a": 3, "b": 3}


@pytest.mark.parametrize("options", [BARE, {"api_key": "theirs"}], ids=["no pages", "clients' keys"])
async def test_a_suspect_that_works_wins_its_share_in_a_trial(backend, proxy, quick_trials, options):
    gateway = await proxy(await backend("a", **options), await backend("b"), pool=IN_TURN)
    await until_served_by(gateway, "a", headers=bearer("theirs"))
    assert await servers(gateway, headers=bearer("theirs")) == {"a": 6, "b": 6}


async def test_clients_never_see_a_failed_trial(backend, proxy, quick_trials):
    a = await backend("a", **BARE, script=NOT_FOUND)
    gateway = await proxy(a, await backend("b"), pool={"scheduler": IN_ORDER})

    async def was_tried_twice():
        assert await gateway.served_by() == "b"
        return len(a.requests) >= 2

    await eventually(was_tried_twice)


@pytest.mark.parametrize(
    ("options", "pool", "status"),
    [({"script": replying(401)}, {"api_key": "ours"}, 401), ({"models": 404, "script": NOT_FOUND}, {}, 404)],
    ids=["key", "path"],
)
async def test_what_polls_cannot_show_costs_no_client_a_reply(backend, proxy, options, pool, status):
    a = await backend("a", **options)
    gateway = await proxy(a, await backend("b"), pool={"scheduler": IN_ORDER, **pool})
    assert [await gateway.served_by(stream=True) for _ in range(5)] == ["b"] * 5
    assert len(a.requests) == 1
    await gateway.until_metric("llmproxy_retries_total", 1, reason="misconfigured")
    assert f"status {status} to a request that another endpoint then served" in problems(gateway, "a")


async def test_one_that_only_requests_gave_away_recovers_in_a_trial(backend, proxy, quick_trials):
    a = await backend("a", script=replying(401))
    gateway = await proxy(a, await backend("b"), pool={"scheduler": IN_ORDER, "api_key": "ours"})
    await gateway.served_by()
    assert "status 401" in problems(gateway, "a")
    a.script = answer
    await until_served_by(gateway, "a")
    assert problems(gateway, "a") == ""


async def test_a_reload_with_the_right_key_is_enough(backend, proxy):
    a = await backend("a", api_key="right")
    gateway = await proxy(a, pool={"api_key": "wrong"})
    assert (await gateway.chat()).status == 401
    await gateway.reload(pools={"default": pool_of(a, api_key="right")})
    await eventually(lambda: "API key" not in problems(gateway, "a"))
    assert await gateway.served_by() == "a"


async def test_a_fallback_serves_while_the_pools_key_is_refused(backend, proxy):
    pools = {
        "default": pool_of(await backend("a", api_key="right"), api_key="wrong"),
        "spare": pool_of(await backend("b")),
    }
    models = {"m": {"pool": "default", "fallbacks": [{"name": "m", "pool": "spare"}]}}
    assert await (await proxy(pools=pools, models=models)).served_by() == "b"


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405])
@pytest.mark.parametrize("has_served", [False, True])
async def test_a_clients_own_bad_request_marks_no_server(backend, proxy, status, has_served):
    def script(received):
        return replying(status)(received) if b"bad" in received.body else answer(received)

    fleet = [await backend("a", script=script, models=404), await backend("b", script=script)]
    gateway = await proxy(*fleet, pool=IN_TURN)
    if has_served:
        assert set(await servers(gateway)) == {"a", "b"}
    assert {(await gateway.chat("bad")).status for _ in range(12)} == {status}
    assert [endpoint.name for endpoint in gateway.proxy.pools[0].serving("m")] == ["a", "b"]
    assert "another endpoint" not in problems(gateway, "a") + problems(gateway, "b")


async def test_a_clients_wrong_key_does_not_mark_a_server_that_serves_others(backend, proxy, quick_trials):
    a = await backend("a", api_key="theirs")
    gateway = await proxy(a, await backend("b"), pool={"scheduler": IN_ORDER})
    await until_served_by(gateway, "a", headers=bearer("theirs"))
    assert [(await gateway.chat(headers=bearer("mistyped"))).status for _ in range(3)] == [401] * 3
    await eventually(lambda: "API key" not in problems(gateway, "a"))
    assert gateway.endpoint("a") in gateway.proxy.pools[0].serving("m")


async def test_a_server_that_has_served_and_then_refuses_all_is_set_aside(backend, proxy):
    a = await backend("a")
    gateway = await proxy(a, await backend("b"), pool=IN_TURN)
    assert set(await servers(gateway)) == {"a", "b"}
    a.script = replying(403)
    statuses = Counter([(await gateway.chat()).status for _ in range(20)])
    assert statuses == {200: 18, 403: 2}
    assert await gateway.metric("llmproxy_endpoint_misconfigured", endpoint="a") == 1


async def test_a_server_that_lacks_one_route_keeps_its_other_traffic(backend, proxy):
    def no_embeddings(received):
        return NOT_FOUND(received) if "embeddings" in received.target else answer(received)

    gateway = await proxy(await backend("a", script=no_embeddings), await backend("b"), pool=IN_TURN)
    for _ in range(10):
        await (await gateway.http.post("/v1/embeddings", json={"model": "m", "input": "x"})).read()
    assert not is_misconfigured(gateway.endpoint("a"))
    await until_served_by(gateway, "a")


async def test_a_server_that_refuses_our_key_draws_no_name_that_others_lack(backend, proxy):
    a = await backend("a", api_key="other")
    gateway = await proxy(a, await backend("b"), pool={"api_key": "ours"})
    assert ((await gateway.chat(model="mistyped")).status, a.requests) == (404, [])


async def test_a_server_that_refuses_our_key_gives_way_to_one_with_no_list(backend, proxy):
    a = await backend("a", api_key="other")
    gateway = await proxy(a, await backend("b", models=404), pool={**IN_TURN, "api_key": "ours"})
    assert (await servers(gateway), a.requests) == ({"b": 12}, [])
