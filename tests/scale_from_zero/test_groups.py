import asyncio

from llmproxy.config.schema import Group
from llmproxy.scale_from_zero.groups import Groups
from llmproxy.scale_from_zero.phases import Phase, PoolStatus
from tests.scale_from_zero.scaled import Slow, ask, machine, polls_pass, refusal, until_phase
from tests.support.backend import answer
from tests.support.waiting import eventually


async def sharing(backend, proxy, names, group, plugin=None, keys=None):
    moves = []
    machines = [await machine(backend, name, moves=moves, models=[name]) for name in names]
    client = await proxy(
        pools={each.name: each.pool(keys, group="gpu", **(plugin or {})) for each in machines},
        models={name: {"pool": name} for name in names},
        groups={"gpu": {"min_awake": 0, **group}},
    )
    return client, moves, *machines


async def test_the_least_recently_used_pool_gives_up_its_place(backend, proxy):
    client, moves, *_ = await sharing(backend, proxy, "abc", {"capacity": 2})
    for name in "aba":
        assert await client.served_by(model=name) == name
        await eventually(
            lambda: not any(each.status.busy for each in client.proxy.scaling.controllers.values())
        )
    assert await client.served_by(model="c") == "c"
    assert moves == ["a up", "b up", "b down", "c up"]


async def test_a_pool_keeps_its_place_for_the_minimum_time(backend, proxy):
    client, moves, *_ = await sharing(backend, proxy, "ab", {"min_awake": "1h"}, {"wait": "1500ms"})
    await client.served_by(model="a")
    assert "group 'gpu'" in (await refusal(await client.chat(model="b")))["message"]
    assert moves == ["a up"]


async def test_a_busy_pool_is_drained_for_one_that_has_waited_and_loses_no_request(backend, proxy):
    client, moves, a, _ = await sharing(
        backend, proxy, "ab", {"max_wait": "100ms"}, keys={"max_in_flight": 1}
    )
    a.server.script = slow = Slow()
    asked = [ask(client, model="a"), ask(client, model="a")]
    await eventually(lambda: a.server.requests)
    await client.until_metric("llmproxy_demand_requests", 2, pool="a")
    asked.append(ask(client, model="b"))
    await until_phase(client, "draining", "a")
    asked.append(ask(client, model="a"))
    await polls_pass(a.server)
    assert (moves, len(a.server.requests)) == (["a up"], 1)
    slow.finish.set()
    assert {reply.status for reply in await asyncio.gather(*asked)} == {200}
    assert moves == ["a up", "a down", "b up", "b down", "a up"]


async def test_pools_under_steady_load_all_get_turns_and_never_overlap(backend, proxy):
    client, moves, *machines = await sharing(backend, proxy, "abc", {"max_wait": 0})
    together = []

    async def count_running(received):
        together.append(sum(each.running for each in machines))
        await answer(received)

    async def keep_asking(name):
        while any(moves.count(f"{other} up") < 2 for other in "abc"):
            assert await client.served_by(model=name) == name

    for each in machines:
        each.server.script = count_running
    await asyncio.gather(*map(keep_asking, "abcabc"))
    assert set(together) == {1}


async def test_a_place_is_not_given_away_until_down_has_worked(backend, proxy):
    client, moves, a, _ = await sharing(backend, proxy, "ab", {})
    await client.served_by(model="a")
    a.status["down"] = 500
    asked = ask(client, model="b")
    await eventually(lambda: "could not be scaled down" in client.log)
    a.status["down"] = 200
    assert (await asked).status == 200
    assert moves == ["a up", "a down", "a down", "b up"]


async def test_a_pool_that_failed_to_start_is_stopped_and_gives_way_at_once(backend, proxy):
    client, moves, a, _ = await sharing(backend, proxy, "ab", {"min_awake": "1h"})
    a.status["up"] = 500
    await refusal(await client.chat(model="a"))
    assert await client.served_by(model="b") == "b"
    assert moves == ["a up", "a down", "b up"]


def group_of(*pools, **rules):
    groups = Groups()
    groups.rules = {"gpu": Group(min_awake=0, **rules)}
    groups.pools = list(pools)
    return groups


def status(phase, **facts):
    return PoolStatus(lambda: None, "gpu", phase, **{"may_stop": True, "max_queue_time": 150, **facts})


def test_a_busy_pool_is_displaced_before_the_waiting_requests_would_time_out():
    busy, waiting = status(Phase.AWAKE, busy=True), status(Phase.QUEUED, queued_since=100, max_queue_time=10)
    groups = group_of(busy, waiting, max_wait=60)
    assert not groups.is_displaced(busy, 109)
    assert groups.is_displaced(busy, 110)


def test_one_waiter_displaces_one_pool_and_none_while_another_is_leaving():
    old, new = status(Phase.AWAKE, used_at=1), status(Phase.AWAKE, used_at=2)
    waiting = status(Phase.QUEUED, queued_since=3)
    groups = group_of(new, old, waiting, capacity=2)
    assert groups.is_displaced(old, 4) and not groups.is_displaced(new, 4)
    old.phase = Phase.DRAINING
    assert groups.is_place_wanted(old) and not groups.is_displaced(new, 4) and not groups.has_place(waiting)
    waiting.phase, waiting.queued_since = Phase.ASLEEP, None
    assert not groups.is_place_wanted(old)


def test_a_free_place_goes_to_the_pool_that_asked_first():
    late, early = status(Phase.QUEUED, queued_since=2), status(Phase.QUEUED, queued_since=1)
    groups = group_of(late, early)
    assert groups.has_place(early) and not groups.has_place(late)
