"""What holding costs where each of many endpoints has a line, and what is kept while that cost is capped."""

import asyncio

import pytest

from llmproxy.admission import queue
from llmproxy.admission.hold.policy import HoldPolicy
from tests.admission.crowds import crowd, finished, in_virtual_time, keep_open, small_fleet


async def sessions_that_fill(servers):
    fleet = small_fleet(servers)
    for number in range(24 * servers):
        keep_open(fleet, 1, "batch", session=f"session {number}")
    await fleet.run_for(6)
    assert fleet.pool.held["fairness"] > 4 * servers
    return fleet


@in_virtual_time
async def test_a_request_is_decided_a_few_times_however_many_lines_there_are(monkeypatch):
    fleet = await sessions_that_fill(24)
    decided = []
    decide = HoldPolicy.decide
    monkeypatch.setattr(HoldPolicy, "decide", lambda *args: decided.append(None) or decide(*args))
    turns = await fleet.run_for(2)
    assert len(decided) < 8 * finished(turns)


@in_virtual_time
async def test_a_free_place_is_filled_at_once_while_other_lines_are_passed_over(monkeypatch):
    async def throughput():
        fleet = await sessions_that_fill(3)
        turns = await fleet.run_for(20)
        fleet.stop()
        return finished(turns)

    uncapped = await throughput()
    monkeypatch.setattr(queue, "_LOOKS_PER_SECOND", 1)
    assert await throughput() == pytest.approx(uncapped, rel=0.05)


@in_virtual_time
async def test_lines_that_were_passed_over_are_asked_again_without_any_event(monkeypatch):
    monkeypatch.setattr(queue, "_LOOKS_PER_SECOND", 4)
    fleet = await crowd(36)
    assert fleet.pool.held["cache"]
    for server in fleet.servers.values():
        monkeypatch.setattr(server, "_advance", lambda: None)
    await asyncio.sleep(0.5)
    fleet.unscraped = set(fleet.servers)
    await fleet.run_for(3)
    assert not fleet.pool.held["cache"]
