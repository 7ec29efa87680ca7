"""Limits and usage belong to the deployment. These tests run on a real Valkey."""

import asyncio
from collections import Counter

import pytest

from tests.gateway.wire import Held
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, metered, until_left, until_running, using


@pytest.fixture
async def store(valkey):
    return await valkey()


@pytest.fixture
def replicas(store, with_admin):
    async def start(count, server, **limits):
        state = {"url": store.url, "timeout": "1s"}
        started = [await with_admin(server, state=state, auth=auth(**limits)) for _ in range(count)]
        await eventually(lambda: all(len(each.proxy.replica.members) >= count - 1 for each in started))
        return started

    return start


@pytest.mark.parametrize(
    "limits", [{"max_concurrent": 2}, {"requests_per_minute": 2}, {"tokens_per_day": 1000}], ids=str
)
async def test_four_replicas_let_in_what_one_would(replicas, backend, limits):
    server = await backend(script=(held := Held()))
    four = await replicas(4, server, **limits)
    burst = [asyncio.create_task(each.chat(headers=TEAM, max_tokens=400)) for each in four * 15]
    await eventually(lambda: sum(task.done() for task in burst) + len(server.requests) == 60)
    held.release()
    assert Counter(reply.status for reply in await asyncio.gather(*burst)) == {200: 2, 429: 58}


async def test_a_place_that_one_replica_frees_can_be_taken_at_once_on_another(replicas, backend):
    pair = await replicas(2, await backend(), max_concurrent=1)
    assert {(await each.chat(headers=TEAM)).status for each in pair * 10} == {200}


async def test_each_charge_and_each_request_counts_once_everywhere(replicas, backend):
    three = await replicas(3, await backend(script=using(40, 10)), tokens_per_day=1000)
    await asyncio.gather(*(each.chat(headers=TEAM, max_tokens=10) for each in three * 4))
    for each in three:
        await until_left(each, 400)
        assert list((await metered(each, 12)).values()) == [12, 480, 0, 120, 0]


@pytest.fixture
def process(store, serve, tmp_path):
    async def start(server, **limits):
        pools, state = {"default": pool_of(server)}, {"url": store.url, "timeout": "1s"}
        config = {"pools": pools, "state": state, "auth": auth(**limits), "timeouts": {"grace": 0}}
        return await serve("--config", write_config(tmp_path / "process.yaml", **config))

    return start


async def test_budgets_and_usage_survive_a_restart(replicas, process, backend):
    server = await backend(script=using(200, 100))
    first = await process(server, tokens_per_day=1000)
    await first.chat(headers=TEAM)
    first.process.terminate()
    await first.process.wait()
    [second] = await replicas(1, server, tokens_per_day=1000)
    assert await second.metric("llmproxy_budget_remaining") == pytest.approx(700, abs=1)
    assert list((await metered(second)).values()) == [1, 200, 0, 100, 0]


async def test_a_replica_that_dies_gives_its_reservations_back(replicas, process, backend):
    server = await backend(script=Held())
    [survivor] = await replicas(1, server, tokens_per_day=1000, max_concurrent=1)
    doomed = await process(server, tokens_per_day=1000, max_concurrent=1)
    stream = await doomed.open_chat(headers=TEAM, stream=True, max_tokens=900)
    await until_running(survivor, 1)
    doomed.process.kill()
    await until_running(survivor, 0)
    await until_left(survivor, 1000)
    stream.close()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_without_the_store_traffic_flows_under_local_limits(replicas, store, backend, fault):
    a, b = await replicas(2, await backend(script=using(300, 100)), tokens_per_day=1000)
    getattr(store, fault)()
    assert [(await a.chat(headers=TEAM, max_tokens=300)).status for _ in range(3)] == [200, 200, 429]
    report = await (await a.admin.get("/api/usage")).json()
    assert (report["store_is_down"], report["scope"], report["usage"][0]["requests"]) == (True, "process", 2)

    await store.start() if fault == "kill" else store.thaw()
    await until_left(b, 200)
    assert (await metered(b, 2))["requests"] == 2


async def test_the_released_streams_carry_nothing_of_limits(replicas, store, backend):
    """A released replica reads `events` and `load` only, so it can share a store with this one."""
    [gateway] = await replicas(1, await backend(script=using(5, 5)), tokens_per_day=1000)
    await gateway.chat(headers=TEAM)
    await eventually(lambda: store.names("llmproxy:v1:usage:*"))
    for stream in ("events", "load"):
        assert "team" not in str(await store.client.xrange(f"llmproxy:v1:{stream}"))
    assert [name for name in await store.names() if await store.client.ttl(name) == -1] == []


async def test_what_cannot_be_read_in_the_store_is_ignored(replicas, store, backend):
    await store.client.hset("llmproxy:v1:budgets", "team", "{")
    await store.client.xadd("llmproxy:v1:limits", {"from": "newer", "data": '{"v": 2}'})
    [gateway] = await replicas(1, await backend(), tokens_per_day=1000)
    assert (await gateway.chat(headers=TEAM)).status == 200
    assert await gateway.metric("llmproxy_state_ignored_messages_total") >= 2
