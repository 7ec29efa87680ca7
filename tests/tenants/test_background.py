"""A background response is reserved for while it runs, and charged once when it ends."""

import pytest

from llmproxy.dispatch import background
from tests.gateway.wire import replying
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, described, metered, until_left, until_running

QUEUED = {"id": "resp_1", "background": True, "status": "queued", "usage": None}
COMPLETED = {**QUEUED, "status": "completed", "usage": {"input_tokens": 10, "output_tokens": 40}}
STORED = "/v1/responses/resp_1"
DAILY = 1000


@pytest.fixture
def start(with_admin, backend):
    async def start(created=QUEUED):
        server = await backend(script=replying(200, created))
        server.pages[STORED] = replying(200, QUEUED)
        gateway = await with_admin(server, auth=auth(tokens_per_day=DAILY, max_concurrent=1))
        body = {"model": "m", "input": "Hi", "background": True, "max_output_tokens": 900}
        assert (await gateway.http.post("/v1/responses", json=body, headers=TEAM)).status == 200
        await until_running(gateway, 0)
        return gateway, server

    return start


def polls_of(server):
    return sum(received.target == STORED for received in server.polls)


@pytest.mark.parametrize("output", [[], ["word " * 100_000]], ids=["small", "large"])
async def test_it_holds_its_limit_until_it_ends_and_then_pays_what_it_used(start, output):
    gateway, server = await start()
    await eventually(lambda: polls_of(server) >= 2)
    assert (await described(gateway))["budgets"]["tokens_per_day"]["remaining"] < 100
    server.pages[STORED] = replying(200, {"output": output, **COMPLETED})
    for _ in range(3):
        assert (await gateway.http.get(STORED, headers=TEAM)).status == 200
    await until_left(gateway, DAILY - 50)
    assert list((await metered(gateway)).values()) == [1, 10, 0, 40, 0]
    assert await gateway.metric("llmproxy_output_tokens_total") == 40


@pytest.mark.parametrize(
    "ending", [404, replying(200, {**QUEUED, "status": "cancelled"})], ids=["deleted", "cancelled"]
)
async def test_one_that_ends_without_usage_is_estimated(start, ending):
    gateway, server = await start()
    server.pages[STORED] = ending
    counted = await metered(gateway)
    assert counted["estimated_requests"] == 1 and counted["output_tokens"] < 300


async def test_one_that_fails_costs_nothing(start):
    gateway, server = await start()
    server.pages[STORED] = replying(200, {**QUEUED, "status": "failed"})
    await until_left(gateway, DAILY)


async def test_one_whose_server_is_gone_costs_nothing(start, monkeypatch):
    monkeypatch.setattr(background, "_LONGEST_SILENCE", 0.3)
    gateway, server = await start()
    await server.stop()
    await until_left(gateway, DAILY)


@pytest.mark.parametrize(("then", "cost"), [(404, 0), (replying(200, COMPLETED), 50)], ids=["lost", "kept"])
async def test_it_is_followed_through_an_outage(start, then, cost):
    gateway, server = await start()
    server.pages[STORED] = 503
    before = polls_of(server)
    await eventually(lambda: polls_of(server) > before + 1)
    server.pages[STORED] = then
    await until_left(gateway, DAILY - cost)


@pytest.mark.parametrize(("stored", "output"), [(COMPLETED, 40), (QUEUED, 512)], ids=["ended", "running"])
async def test_it_is_settled_at_shutdown(start, monkeypatch, stored, output):
    monkeypatch.setattr(background, "_SHORTEST_PAUSE", 60)
    monkeypatch.setattr(background, "_LONGEST_PAUSE", 60)
    monkeypatch.setattr(background, "_LAST_POLL", 10)
    gateway, server = await start()
    await eventually(lambda: polls_of(server))
    server.pages[STORED] = replying(200, stored)
    await gateway.proxy.dispatcher.close()
    counted = await metered(gateway)
    assert (counted["requests"], counted["output_tokens"]) == (1, output)


async def test_an_id_that_would_lead_to_another_route_is_not_polled(start):
    gateway, server = await start({**QUEUED, "id": "../../sleep"})
    assert (await metered(gateway))["output_tokens"] == 900
    assert len(server.requests) == 1


async def test_past_its_keys_bound_it_pays_its_limit(start, monkeypatch):
    monkeypatch.setattr(background, "_MAX_PER_KEY", 0)
    gateway, server = await start()
    assert (await metered(gateway))["output_tokens"] == 900
    assert not polls_of(server)
