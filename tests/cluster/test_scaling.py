"""Scale-from-zero among replicas. The first replica that a test starts is the leader."""

import asyncio
import json

import pytest

from llmproxy.scale_from_zero import controller, election
from tests.scale_from_zero.scaled import Slow, ask, machine, polls_pass, refusal, until_phase
from tests.support.backend import answer
from tests.support.proxy import write_config
from tests.support.waiting import eventually

KEY = "llmproxy:v1:scaling"


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(election, "_HEARTBEAT_TTL", 1.5)
    monkeypatch.setattr(controller, "_EXIT_TIMEOUT", 0.5)


@pytest.fixture
async def store(valkey):
    return await valkey()


@pytest.fixture
def replicas(store, proxy):
    async def start(count, config):
        return [await proxy(state={"url": store.url}, **config) for _ in range(count)]

    return start


async def sharing(backend, names, **group):
    moves = []
    machines = [await machine(backend, name, moves=moves, models=[name]) for name in names]
    config = {
        "pools": {each.name: each.pool(group="gpu") for each in machines},
        "models": {name: {"pool": name} for name in names},
        "groups": {"gpu": {"min_awake": 0, "max_wait": 0, **group}},
    }
    return config, moves, *machines


async def test_one_replica_activates_for_all_and_one_scales_down(backend, replicas):
    a = await machine(backend)
    three = await replicas(3, a.config(idle="500ms"))
    assert await asyncio.gather(*(each.served_by() for each in three * 3)) == ["a"] * 9
    for each in three:
        await until_phase(each, "asleep")
    assert a.moves == ["a up", "a down"]


async def test_a_request_on_another_replica_keeps_the_pool_awake(backend, replicas):
    a = await machine(backend, script=(slow := Slow()))
    _, second = await replicas(2, a.config(idle="100ms"))
    asked = ask(second)
    await eventually(lambda: a.server.requests)
    await polls_pass(a.server, 300)
    assert a.moves == ["a up"]
    slow.finish.set()
    assert (await asked).status == 200
    await eventually(lambda: a.moves == ["a up", "a down"])


async def test_requests_during_a_scale_down_are_served_even_on_a_new_replica(backend, replicas):
    a = await machine(backend, running=True)
    a.go["down"].clear()
    both = await replicas(2, config := a.config(idle="500ms"))
    await eventually(lambda: a.moves)
    asked = [ask(each) for each in both + await replicas(1, config)]
    await polls_pass(a.server)
    assert not a.server.requests
    a.go["down"].set()
    assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert a.moves[:2] == ["a down", "a up"]


async def test_a_failed_start_is_told_to_those_who_wait_on_other_replicas(backend, replicas):
    a = await machine(backend)
    a.status["up"] = 500
    _, second = await replicas(2, a.config())
    assert (await refusal(await second.chat()))["code"] == "activation_failed"


async def test_a_displaced_pool_waits_for_the_replies_of_every_replica(backend, replicas):
    config, moves, a, _ = await sharing(backend, "ab")
    a.server.script = slow = Slow()
    _, second, third = await replicas(3, config)
    asked = [ask(second, model="a")]
    await eventually(lambda: a.server.requests)
    asked.append(ask(third, model="b"))
    await until_phase(second, "draining", "a")
    await polls_pass(a.server, 60)
    assert moves == ["a up"]
    slow.finish.set()
    assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert moves == ["a up", "a down", "b up"]


async def test_a_group_keeps_its_capacity_while_each_replica_wants_another_pool(backend, replicas, store):
    config, moves, *machines = await sharing(backend, "abc")
    together = []

    async def count_running(received):
        together.append(sum(each.running for each in machines))
        await answer(received)

    async def keep_asking(replica, name):
        while any(moves.count(f"{other} up") < 3 for other in "abc"):
            assert await replica.served_by(model=name) == name

    async def empty_the_store():
        await eventually(lambda: len(moves) >= 5)
        await store.client.flushall()

    for each in machines:
        each.server.script = count_running
    await asyncio.gather(empty_the_store(), *map(keep_asking, await replicas(3, config), "abc"))
    assert set(together) == {1}


async def test_an_endpoint_that_answers_after_down_gets_nothing_from_any_replica(backend, replicas):
    a = await machine(backend, running=True)
    a.obeys = False
    [first] = await replicas(1, config := a.config(idle="500ms"))
    await until_phase(first, "asleep")
    [second] = await replicas(1, config)
    a.go["up"].clear()
    asked = ask(second)
    await eventually(lambda: a.moves == ["a down", "a up"])
    assert not a.server.requests
    a.go["up"].set()
    assert (await asked).status == 200


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_without_the_store_a_pool_is_woken_and_not_scaled_down(backend, replicas, store, fault):
    a = await machine(backend)
    _, second = await replicas(2, a.config(idle="100ms"))
    getattr(store, fault)()
    assert await second.served_by() == "a"
    await polls_pass(a.server, 200)
    assert a.moves == ["a up"]
    await store.start() if fault == "kill" else store.thaw()
    await eventually(lambda: a.moves == ["a up", "a down"])


async def test_a_leader_that_dies_while_activating_is_replaced(backend, replicas, store, serve, tmp_path):
    a = await machine(backend)
    a.go["up"].clear()
    path = write_config(tmp_path / "leader.yaml", state={"url": store.url}, **a.config())
    leader = await serve("--config", path)
    [second] = await replicas(1, a.config())
    asked = ask(second)
    await eventually(lambda: a.moves)
    await until_phase(second, "waking")
    assert await second.metric("llmproxy_activations_total") == 0
    a.obeys = False
    leader.process.kill()
    await eventually(lambda: a.moves == ["a up", "a up"])
    a.go["up"].set()
    await a.switch(True)
    assert (await asked).status == 200


@pytest.mark.parametrize(
    "heartbeat",
    [
        '{"v":1,"since":9000000000000000,"pools":{"default":{"phase":"awake","acting":false,"waiting":false,'
        '"busy":false,"unused_for":900.5,"drain":"","lingering":false,"failure":"",'
        '"retry_in":0,"added":1}}}',
        "unreadable",
    ],
    ids=["format-1", "unreadable"],
)
async def test_a_replica_that_does_not_confirm_the_drain_prevents_it(backend, replicas, store, heartbeat):
    a = await machine(backend, running=True)

    silenced = asyncio.Event()  # on Python 3.11 this client can swallow a cancellation

    async def keep_posting():
        while not silenced.is_set():
            seconds, microseconds = await store.client.time()
            await store.client.hset(KEY, "other", f"{seconds * 1000 + microseconds // 1000} {heartbeat}")
            await polls_pass(a.server, 4)

    posting = asyncio.create_task(keep_posting())
    [replica] = await replicas(1, a.config(idle="100ms"))
    await polls_pass(a.server, 200)
    assert replica.proxy.pools[0].phase == ("awake" if heartbeat == "unreadable" else "draining")
    assert await replica.served_by() == "a"
    assert not a.moves
    assert replica.log.count("cannot be read") == (heartbeat == "unreadable")
    silenced.set()
    await posting
    await eventually(lambda: a.moves == ["a down"])
    await replica.proxy.close()
    [left] = await store.client.hvals(KEY)
    assert json.loads(left.partition(b" ")[2])["pools"] == {}
