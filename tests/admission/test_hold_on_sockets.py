"""What a client and an autoscaler see of holding."""

import pytest

from tests.support.backend import DONE
from tests.support.overload import FILLERS
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

HELD = "llmproxy_held_requests"


async def test_a_held_request_counts_as_demand_and_goes_when_there_is_room(proxy, overload):
    running = await proxy(overload.backend)
    await overload.fill(running)
    held = overload.send(running)
    await running.until_metric(HELD, 1, pool="default", reason="fairness")
    assert await running.metric("llmproxy_demand_requests") == FILLERS + 1
    assert len(overload.backend.requests) == FILLERS
    overload.relieve()
    assert (await held).status == 200
    assert await running.metric(HELD) == 0


async def test_a_held_stream_gets_heartbeats_and_then_its_reply(proxy, overload):
    running = await proxy(overload.backend, timeouts={"commit": "200ms"})
    await overload.fill(running)
    reply = await running.open_chat(stream=True)
    for _ in range(2):
        assert (await reply.content.readuntil(b"\n\n")).startswith(b":")
    assert await running.metric(HELD) == 1
    overload.relieve()
    assert (await reply.read()).endswith(DONE)


async def test_a_held_request_whose_client_leaves_is_never_sent(proxy, overload):
    running = await proxy(overload.backend)
    await overload.fill(running)
    held = overload.send(running)
    await running.until_metric(HELD, 1)
    held.cancel()
    await running.until_metric(HELD, 0)
    assert await running.metric("llmproxy_demand_requests") == len(overload.backend.requests) == FILLERS


@pytest.mark.parametrize(
    "config",
    [
        {"pool": {"hold": {"enabled": False}}},
        {"pool": {"scheduler": "least-requests"}},
        {"pool": {"hold": {"max_wait": "100ms"}}},
        {"queue": {"max_requests": 0}},
        {"models": {"m": {"criticality": "critical"}}},
    ],
    ids=["turned off", "another preset", "at max_wait", "the queue is full", "critical"],
)
async def test_a_request_is_forwarded_to_a_full_engine(proxy, overload, config):
    running = await proxy(overload.backend, **config)
    await overload.fill(running)
    sent = overload.send(running)
    await eventually(lambda: len(overload.backend.requests) == FILLERS + 1)
    overload.relieve()
    assert (await sent).status == 200


async def test_another_preset_may_hold_and_a_reload_that_turns_it_off_lets_everyone_go(proxy, overload):
    running = await proxy(overload.backend, pool={"scheduler": "least-requests", "hold": {"enabled": True}})
    await overload.fill(running)
    overload.send(running)
    await running.until_metric(HELD, 1)
    await running.reload(pools={"default": pool_of(overload.backend, hold={"enabled": False})})
    await eventually(lambda: len(overload.backend.requests) == FILLERS + 1)


async def test_a_request_for_many_choices_is_that_much_load(proxy, overload):
    running = await proxy(overload.backend)
    sent = overload.send(running, n=64)
    await eventually(lambda: overload.backend.requests)
    endpoint = running.endpoint("a")
    assert (endpoint.in_flight, endpoint.load) == (1, 64)
    overload.relieve()
    await sent
    await eventually(lambda: endpoint.load == 0)
