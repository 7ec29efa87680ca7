"""Batch jobs that flood the engines, in virtual time."""

import asyncio
import random

import pytest

from llmproxy.fleet.health import State
from llmproxy.protocol.errors import Refused
from tests.admission.crowds import (
    every_second,
    finished,
    hit_rate,
    in_virtual_time,
    keep_open,
    of,
    p90_wait,
    small_fleet,
    text,
    were_held,
)
from tests.support.virtual_fleet import Server, VirtualFleet


async def flood(**options):
    fleet = small_fleet(**options)
    keep_open(fleet, 200, "batch")
    await fleet.run_for(20)
    return fleet


async def chat_beside_a_flood(**options):
    fleet = await flood(**options)
    every_second(fleet, "chat", 500, key_name="chat")
    turns = await fleet.run_for(40)
    wait = p90_wait(of("chat", turns))
    fleet.stop()
    return wait, finished(turns)


@pytest.mark.parametrize("replicas", [1, 2])
@in_virtual_time
async def test_chat_does_not_wait_behind_a_batch_job_and_the_engines_stay_full(replicas):
    unheld_wait, unheld_throughput = await chat_beside_a_flood(holds=False)
    wait, throughput = await chat_beside_a_flood(replicas=replicas)
    assert unheld_wait > 8 and wait < 1.5
    assert throughput > 0.95 * unheld_throughput


@in_virtual_time
async def test_a_burst_is_not_held():
    fleet = small_fleet()
    turns = await asyncio.gather(*(fleet.ask([text(100)]) for _ in range(60)))
    assert were_held([*turns, await fleet.ask([text(100)])]) == []


@in_virtual_time
async def test_nobody_is_held_until_there_is_someone_to_be_fair_to():
    fleet = await flood(has_rivals=False)
    assert were_held(fleet.turns) == []
    every_second(fleet, "chat", 500, key_name="chat")
    await fleet.run_for(30)
    assert p90_wait(of("chat", await fleet.run_for(20))) < 1.5


@pytest.mark.parametrize("stream", [True, False])
@in_virtual_time
async def test_chat_does_not_wait_however_deep_and_sudden_the_backlog_is(stream):
    fleet = small_fleet()
    keep_open(fleet, 1400, "batch", stream=stream)
    every_second(fleet, "chat", 500, key_name="chat")
    turns = await fleet.run_for(65)
    assert max(turn.wait for turn in of("batch", turns)) > 60
    assert p90_wait(of("chat", turns)) < 1.5


@in_virtual_time
async def test_late_first_tokens_do_not_starve_an_engine_that_has_no_queue():
    async def throughput(**options):
        fleet = VirtualFleet([Server(max_num_seqs=64)], has_rivals=True, **options)
        generate = fleet.servers["A"].generate

        async def from_afar(*arguments):
            await asyncio.sleep(1)
            return await generate(*arguments)

        fleet.servers["A"].generate = from_afar
        keep_open(fleet, 200, "batch")
        await fleet.run_for(30)
        done = finished(await fleet.run_for(40))
        fleet.stop()
        return done

    assert await throughput() > 0.85 * await throughput(holds=False)


@in_virtual_time
async def test_a_full_queue_refuses_the_key_with_the_most_in_it_unless_that_is_alone():
    fleet = await flood(queue={"max_requests": 50})
    assert (await fleet.ask([text(500)], key_name="batch")).ended_at
    fleet.dismiss_clients()
    await fleet.run_for(0.01)
    await fleet.ask([text(500)], key_name="chat")
    batch = [asyncio.create_task(fleet.ask([text(500)], key_name="batch")) for _ in range(200)]
    await asyncio.sleep(0.01)
    assert (await fleet.ask([text(500)], key_name="chat")).ended_at
    refusals = [
        each for each in await asyncio.gather(*batch, return_exceptions=True) if isinstance(each, Refused)
    ]
    assert {(each.status, each.code, each.retry_after) for each in refusals} == {(429, "queue_full", 1)}


@pytest.mark.parametrize("weight", [1, 3])
@in_virtual_time
async def test_keys_take_turns_by_tokens_and_weight(weight):
    fleet = small_fleet()
    keep_open(fleet, 60, "long", tokens=2000, weight=weight)
    keep_open(fleet, 120, "brief", tokens=500)
    await fleet.run_for(40)
    turns = await fleet.run_for(60)
    ratio = (2040 * finished(of("long", turns))) / (540 * finished(of("brief", turns)))
    assert ratio == pytest.approx(weight, rel=0.15)


@in_virtual_time
async def test_a_short_request_does_not_wait_behind_long_ones_of_its_own_key():
    fleet = await flood()
    every_second(fleet, "short", 30, key_name="batch")
    turns = await fleet.run_for(30)
    assert p90_wait(of("batch", turns)) > 8
    assert p90_wait(of("short", turns)) < 1.5


@in_virtual_time
async def test_a_flood_of_short_requests_does_not_starve_long_ones():
    fleet = small_fleet()
    keep_open(fleet, 4, "long", tokens=2000)
    keep_open(fleet, 200, "short", tokens=30)
    await fleet.run_for(30)
    turns = await fleet.run_for(30)
    assert p90_wait(of("long", turns)) < p90_wait(of("short", turns))


@in_virtual_time
async def test_a_critical_request_is_not_held():
    fleet = await flood()
    turn = await fleet.ask([text(500)], key_name="batch", criticality="critical")
    assert fleet.pool.held["fairness"] > 100
    assert were_held([turn]) == []


@in_virtual_time
async def test_the_hold_ends_only_when_no_endpoint_has_had_metrics_for_long():
    fleet = await flood()
    assert fleet.pool.held["fairness"] > 100
    fleet.unscraped = {"B"}
    await fleet.run_for(1)
    assert fleet.pool.held["fairness"] > 100
    fleet.unscraped = {"A", "B"}
    await fleet.run_for(5)
    assert fleet.pool.held["fairness"] > 100
    await fleet.run_for(26)
    assert fleet.pool.held["fairness"] == 0


@in_virtual_time
async def test_sessions_move_to_an_endpoint_that_joins_a_full_fleet():
    fleet = small_fleet()
    newcomer = fleet.pool.by_name["B"]
    fleet.pool.override(newcomer, "test", State.DRAINING)
    for number in range(80):
        keep_open(fleet, 1, "batch", session=f"session {number}")
    await fleet.run_for(20)
    assert fleet.pool.held["fairness"] > 50
    fleet.pool.override(newcomer, "test", None)
    await fleet.run_for(0.01)
    assert newcomer.in_flight
    await fleet.run_for(10)
    assert newcomer.in_flight >= 16


@in_virtual_time
async def test_a_held_request_is_not_shed_when_the_endpoints_saturate_meanwhile():
    fleet = await flood(hold={"max_wait": 30})
    assert not any(endpoint.saturated for endpoint in fleet.pool.endpoints)
    held = asyncio.create_task(fleet.ask([text(500)], criticality="sheddable"))
    keep_open(fleet, 100, "urgent", criticality="critical")
    await fleet.run_for(2)
    with pytest.raises(Refused, match="shed"):
        await fleet.ask([text(500)], criticality="sheddable")
    assert (await held).record.held == pytest.approx(30)


@in_virtual_time
async def test_an_engine_that_others_fill_holds_nobody():
    """Holding would only hand our places to them."""
    fleet = small_fleet(servers=1)

    async def bypass():
        while True:
            await fleet.servers["A"].generate([text(500)], 40, lambda: None)

    for _ in range(40):
        fleet.start(bypass())
    keep_open(fleet, 20, "batch")
    assert were_held(await fleet.run_for(30)) == []


@in_virtual_time
async def test_long_conversations_wait_for_their_caches_when_every_engine_is_full():
    async def converse(fleet):
        history = [text(20_000)]
        while True:
            history.append(text(100))
            await fleet.ask(list(history), random.randint(20, 200))

    fleet = VirtualFleet([Server(max_num_seqs=2, kv_tokens=1_000_000) for _ in range(3)], has_rivals=True)
    for _ in range(18):
        fleet.start(converse(fleet))
    await fleet.run_for(60)
    turns = await fleet.run_for(120)
    assert len(were_held(turns)) > len(turns) / 2
    assert hit_rate(turns) > 0.97
