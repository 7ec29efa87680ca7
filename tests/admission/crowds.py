"""Clients for a `VirtualFleet`, and what is measured of them."""

import asyncio
import functools
import random
import statistics
from collections import Counter

from llmproxy.planning.plan.prompts import TOKEN_BYTES
from llmproxy.planning.plan.virtual_time import run_in_virtual_time
from tests.support.virtual_fleet import Server, VirtualFleet

# The caches of two servers keep the histories of about 18 agents.
CACHE_TOKENS = 60_000
_SYSTEM_PROMPT = b"rule" * 500


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return run_in_virtual_time(test(*args, **kwargs))

    return run


def text(tokens):
    return random.randbytes(tokens * TOKEN_BYTES)


async def agent(fleet, name, **fields):
    """Sends its whole history at every turn, and starts a new task when one is done."""
    await asyncio.sleep(random.uniform(0, 10))
    while True:
        history = [_SYSTEM_PROMPT, text(random.randint(2000, 5000))]
        for _ in range(random.randint(15, 30)):
            history.append(text(random.randint(100, 300)))
            await fleet.ask(list(history), client=name, **fields)
            await asyncio.sleep(random.expovariate(1))


async def crowd(agents, offload_tokens=0, **options):
    """Gives a fleet of two servers, once its agents have settled."""
    servers = [Server(kv_tokens=CACHE_TOKENS, offload_tokens=offload_tokens) for _ in range(2)]
    fleet = VirtualFleet(servers, **options)
    for number in range(agents):
        fleet.start(agent(fleet, number))
    await fleet.run_for(60)
    return fleet


def keep_open(fleet, requests, key, tokens=500, **fields):
    """A batch job: unrelated prompts, with so many open at all times."""

    async def work():
        while True:
            await fleet.ask([text(tokens)], random.randint(20, 60), client=key, key_name=key, **fields)

    for _ in range(requests):
        fleet.start(work())


def every_second(fleet, client, tokens, **fields):
    async def work():
        while True:
            await asyncio.sleep(random.expovariate(1))
            fleet.start(fleet.ask([text(tokens)], client=client, **fields))

    fleet.start(work())


def small_fleet(servers=2, **options):
    """Each server runs 16 requests at once, and several keys are configured."""
    return VirtualFleet([Server(max_num_seqs=16) for _ in range(servers)], **{"has_rivals": True, **options})


def of(client, turns):
    found = [turn for turn in turns if turn.client == client]
    assert found
    return found


def finished(turns):
    return sum(turn.ended_at is not None for turn in turns)


def hit_rate(turns):
    ended = [turn for turn in turns if turn.ended_at]
    return sum(turn.cached_tokens for turn in ended) / sum(turn.record.prompt_tokens for turn in ended)


def fairness(turns):
    """Jain's index of the turns that each client finished: 1 when all finished as many."""
    counts = Counter()
    for turn in turns:
        counts[turn.client] += turn.ended_at is not None
    return counts.total() ** 2 / (len(counts) * sum(count**2 for count in counts.values()))


def p90_wait(turns):
    return statistics.quantiles([turn.wait for turn in turns], n=10)[-1]


def were_held(turns):
    return [turn for turn in turns if turn.record.hold_reason]
