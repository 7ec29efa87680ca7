"""Replicas race for the last of a budget, over a stream that the test moves by hand."""

import asyncio

import pytest

from llmproxy.cluster.claims import Claims
from llmproxy.config.schema import ClientKey
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.tenant import Amount


@pytest.fixture
async def replicas():
    """Three that know of each other, with a budget of 1,000 tokens that takes a day to refill."""
    replicas = [Limits() for _ in range(3)]
    for limits in replicas:
        limits.configure([ClientKey(name="team", key="secret", tokens_per_day=1000)])
        limits.arbiter = Claims(limits, timeout=30, has_rivals=lambda: True)
    await exchange_reports(replicas)
    return replicas


async def exchange_reports(replicas):
    await asyncio.sleep(0)
    arbiters = [limits.arbiter for limits in replicas]
    reports = [claims.take_report(0, whole=True) for claims in arbiters]
    for sender, report in enumerate(reports):
        for receiver, claims in enumerate(arbiters):
            if receiver == sender:
                claims.own_report_came_back(report.number)
            else:
                claims.apply_holdings(str(sender), report)


async def race(replicas, *requests):
    """Each request is the number of its replica and its tokens. Gives their shortfalls."""
    tasks = [
        asyncio.create_task(replicas[at].reserve(replicas[at].tenants["team"], Amount(1, 1, tokens), None))
        for at, tokens in requests
    ]
    while not all(task.done() for task in tasks):
        await exchange_reports(replicas)
    return [task.result() for task in tasks]


async def test_the_wait_of_a_refusal_leaves_out_claims_that_lost(replicas):
    winner, *losers = await race(replicas, (0, 1000), (1, 1000), (2, 1000))
    assert winner is None
    assert [loser.wait for loser in losers] == pytest.approx([86400, 86400], rel=0.01)


@pytest.mark.parametrize("replica", [1, 2], ids=["on its replica", "on another"])
async def test_a_request_that_fits_is_not_refused_for_a_claim_that_loses(replicas, replica):
    shortfalls = await race(replicas, (0, 600), (1, 900), (replica, 300))
    assert [shortfall is None for shortfall in shortfalls] == [True, False, True]
    assert sum(limits.tenants["team"].held_here.tokens for limits in replicas) == 900
