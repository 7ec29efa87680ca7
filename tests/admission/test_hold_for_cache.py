"""A crowd of agents whose histories outgrow the caches, in virtual time."""

import random

import pytest

from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.health import State
from llmproxy.protocol.model_list import ListedModel
from llmproxy.protocol.prompt import hash_blocks
from llmproxy.sessions import state_key
from llmproxy.sim.tokens import TOKEN_BYTES
from llmproxy.telemetry.records import RequestRecord
from tests.admission.crowds import (
    CACHE_TOKENS,
    agent,
    crowd,
    every_second,
    fairness,
    finished,
    hit_rate,
    in_virtual_time,
    of,
    text,
    were_held,
)
from tests.support.fleet import make_request
from tests.support.virtual_fleet import Server, Turn, VirtualFleet, now

FITS = 14
TOO_MANY = 40


async def measure(agents, **options):
    fleet = await crowd(agents, **options)
    turns = await fleet.run_for(120)
    fleet.stop()
    return turns


async def ask_in_vain(fleet, messages):
    """Takes a request to an engine that turns it down at once."""
    blocks = hash_blocks(messages)[::-1]
    request = make_request(fleet.pool, blocks=blocks, prompt_tokens=sum(map(len, messages)) // TOKEN_BYTES)
    turn = Turn(None, RequestRecord("", "POST", request.path, started=now()))
    lease = await fleet.replicas[0].gate.enter(
        Ticket(request, turn.record, state_key("", "in vain"), minted=True)
    )
    lease.turned_down()
    lease.release()
    return turn


@in_virtual_time
async def test_a_crowd_keeps_its_throughput_and_nobody_starves():
    with_room = await measure(FITS)
    thrashing = await measure(TOO_MANY, holds=False)
    held = await measure(TOO_MANY)
    assert hit_rate(thrashing) < 0.4 and hit_rate(held) > 0.8
    assert finished(held) > max(0.95 * finished(with_room), 1.8 * finished(thrashing))
    assert fairness(held) > 0.85
    assert max(turn.record.held for turn in held) <= 55.001


@pytest.mark.parametrize("cap", [3, 10])
@in_virtual_time
async def test_a_crowd_that_reaches_max_in_flight_is_held_within_it(cap):
    fleet = await crowd(TOO_MANY, max_in_flight=cap)
    loads = []
    fleet.replicas[0].gate.on_pick = [lambda _, endpoint: loads.append(endpoint.in_flight)]
    turns = await fleet.run_for(60)
    assert hit_rate(turns) > 0.8
    assert max(loads) <= cap


@in_virtual_time
async def test_at_max_in_flight_stale_metrics_leave_only_the_wait_for_room():
    fleet = await crowd(TOO_MANY, max_in_flight=3)
    assert fleet.pool.held["cache"] > 10
    fleet.unscraped = {"A", "B"}
    await fleet.run_for(1)
    assert not any(fleet.pool.held.values())
    assert fleet.pool.in_flight == 6


@in_virtual_time
async def test_nothing_is_held_while_there_is_room():
    fleet = await crowd(FITS)
    await fleet.run_for(120)
    assert hit_rate(fleet.turns) > 0.85
    assert were_held(fleet.turns) == []


@in_virtual_time
async def test_replicas_hold_a_crowd_as_one():
    alone = await measure(TOO_MANY)
    random.seed(1)  # The same crowd comes again.
    three = await measure(TOO_MANY, replicas=3)
    # The share is about 0.92, and has been as low as 0.83 with another seed.
    # With no holding it is about 0.35.
    assert finished(three) > 0.85 * finished(alone)
    # It cannot be the 0.85 of one proxy: each replica orders only its own line, and so a conversation can be
    # passed by later ones that wait at another.
    assert fairness(three) > 0.8


@pytest.mark.parametrize(
    "request_", [{"tokens": 200}, {"tokens": 6000, "criticality": "critical"}], ids=["short", "critical"]
)
@in_virtual_time
async def test_a_short_or_critical_request_passes_the_crowd(request_):
    fleet = await crowd(TOO_MANY)
    every_second(fleet, "passing", **request_)
    turns = await fleet.run_for(20)
    assert fleet.pool.held["cache"] > 10
    assert were_held(of("passing", turns)) == []


@pytest.mark.parametrize("max_model_len", [None, 20_000])
@in_virtual_time
async def test_a_prompt_that_no_engine_can_take_is_not_held(max_model_len):
    fleet = await crowd(TOO_MANY)
    for endpoint in fleet.pool.endpoints:
        endpoint.models = {"x": ListedModel(None, max_model_len, {"id": "x"})}
    assert fleet.pool.held["cache"] > 10
    assert were_held([await ask_in_vain(fleet, [text((max_model_len or CACHE_TOKENS) + 1000)])]) == []


@in_virtual_time
async def test_a_prompt_that_no_engine_can_take_does_not_end_the_hold():
    fleet = await crowd(TOO_MANY)
    await ask_in_vain(fleet, [text(2_000_000)])
    turns = await fleet.run_for(20)
    assert fleet.pool.held["cache"] > 10
    assert hit_rate(turns) > 0.8


@in_virtual_time
async def test_a_light_key_passes_the_crowd_though_its_prompts_are_long():
    fleet = await crowd(TOO_MANY)
    every_second(fleet, "chat", 2000, key_name="chat")
    turns = await fleet.run_for(20)
    assert fleet.pool.held["cache"] > 10
    assert not any(turn.record.hold_reason == "cache" for turn in of("chat", turns))


@pytest.mark.parametrize(("stream", "shortest", "longest"), [(True, 100, 240), (False, 54, 55)])
@in_virtual_time
async def test_in_a_deep_line_only_streams_wait_longer(stream, shortest, longest):
    fleet = VirtualFleet([Server(kv_tokens=CACHE_TOKENS)])
    for number in range(45):
        fleet.start(agent(fleet, number, stream=stream))
    turns = await fleet.run_for(330)
    assert shortest < max(turn.record.held for turn in turns) <= longest + 0.001


@in_virtual_time
async def test_a_fleet_that_keeps_up_in_spite_of_misses_holds_nobody():
    fleet = VirtualFleet([Server(kv_tokens=CACHE_TOKENS, speed=2) for _ in range(2)])
    documents = [text(5000) for _ in range(40)]
    for number in range(600):
        fleet.start(fleet.ask([documents[number % len(documents)], text(50)]))
        await fleet.run_for(0.2)
    assert hit_rate(fleet.turns) < 0.5
    assert were_held(fleet.turns) == []


@in_virtual_time
async def test_at_max_wait_a_request_is_forwarded():
    turns = await measure(TOO_MANY, hold={"max_wait": 3})
    assert max(turn.record.held for turn in turns) == pytest.approx(3)
    assert all(turn.record.endpoint for turn in turns if turn.wait > 3.001)


@in_virtual_time
async def test_with_the_queue_full_a_request_is_forwarded():
    fleet = await crowd(TOO_MANY, queue={"max_requests": 3})
    queued = set()
    for _ in range(60):
        await fleet.run_for(0.5)
        queued.add(sum(fleet.pool.held.values()))
    assert max(queued) == 3


@in_virtual_time
async def test_stale_metrics_end_the_hold():
    fleet = await crowd(TOO_MANY)
    assert fleet.pool.held["cache"] > 10
    fleet.unscraped = {"A", "B"}
    await fleet.run_for(1)
    assert not any(fleet.pool.held.values())


@in_virtual_time
async def test_when_the_crowd_leaves_the_gauges_are_zero_and_an_idle_server_holds_nobody():
    fleet = await crowd(TOO_MANY)
    assert fleet.pool.held["cache"] > 10
    fleet.dismiss_clients()
    await fleet.run_for(0.01)
    assert not (any(fleet.pool.held.values()) or fleet.pool.in_flight)
    assert not fleet.replicas[0].queue.waiting
    assert fleet.pool.is_short_of_cache
    assert were_held([await fleet.ask([text(CACHE_TOKENS // 2)])]) == []
    await fleet.run_for(90)
    assert not fleet.pool.is_short_of_cache


@in_virtual_time
async def test_the_capacity_of_an_offload_tier_is_learned_and_nobody_waits_for_the_cache():
    fleet = await crowd(TOO_MANY, offload_tokens=4 * CACHE_TOKENS)
    turns = await fleet.run_for(120)
    assert all(2 < endpoint.cache_tokens / CACHE_TOKENS < 6 for endpoint in fleet.pool.endpoints)
    assert hit_rate(turns) > 0.85
    assert [turn for turn in turns if turn.record.hold_reason == "cache"] == []


@in_virtual_time
async def test_a_crowd_that_outgrows_the_offload_tier_too_is_held():
    """The engines are full before the caches are, so most agents wait for their turn."""
    thrashing = await measure(110, offload_tokens=3 * CACHE_TOKENS, holds=False)
    held = await measure(110, offload_tokens=3 * CACHE_TOKENS)
    assert finished(held) > 1.5 * finished(thrashing)


@in_virtual_time
async def test_the_crowd_spreads_to_endpoints_that_join():
    fleet = VirtualFleet([Server(kv_tokens=CACHE_TOKENS) for _ in range(8)])
    newcomers = fleet.pool.endpoints[2:]
    for endpoint in newcomers:
        fleet.pool.override(endpoint, "test", State.DRAINING)
    for number in range(TOO_MANY):
        fleet.start(agent(fleet, number))
    await fleet.run_for(60)
    assert fleet.pool.held["cache"] > 10
    for endpoint in newcomers:
        fleet.pool.override(endpoint, "test", None)
    await fleet.run_for(1)
    assert fleet.pool.held["cache"] == 0
