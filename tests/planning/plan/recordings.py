"""Recordings of the simulator's engines, which share no code with the planner's."""

import asyncio
import functools
import random
from dataclasses import replace
from itertools import count

from llmproxy.planning.plan.virtual_time import run_in_virtual_time
from llmproxy.planning.replay.text import Prompts
from llmproxy.planning.trace import BLOCK_TOKENS, Line
from llmproxy.sim.engine import Engine
from llmproxy.sim.sequence import Sequence
from llmproxy.sim.settings import SimSettings

SPEED = 0.25
KV_TOKENS = 40_000
SYSTEM_PROMPT = (0, 1)


def line(at, ids, **members):
    return Line(at * 1000, len(ids) * BLOCK_TOKENS, members.pop("output_length", 10), tuple(ids), **members)


def conversations(number=50):
    """All begin with one system prompt. Some pause for so long that a small cache loses them."""
    draws, new_ids, lines = random.Random(1), count(len(SYSTEM_PROMPT)), []
    for conversation in range(number):
        at, ids = conversation * 1.0, list(SYSTEM_PROMPT)
        for _ in range(4):
            ids += [next(new_ids) for _ in range(draws.randint(1, 4))]
            lines.append(line(at, ids, output_length=draws.randint(5, 25), conversation=conversation))
            at += draws.uniform(4, 20)
    return sorted(lines, key=lambda each: each.timestamp)


def recording(servers=2, slow_server=1.0, crowd=0, **settings):
    """Gives the lines of `conversations` under least-requests, for the caller to change.

    After them, one server gets `crowd` long requests, and the others one fewer.
    """
    return [replace(each) for each in _recording(servers, slow_server, crowd, **settings)]


@functools.cache
def _recording(servers, slow_server, crowd, **settings):
    usual = SimSettings(**{"speed": SPEED, "kv_tokens": KV_TOKENS, "block_size": 256, **settings})
    fleet = [replace(usual, speed=usual.speed / slow_server), *[usual] * (servers - 1)]
    late = [line(200 + n / 2, SYSTEM_PROMPT, output_length=500) for n in range(servers * (crowd - 1) + 1)]
    return run_in_virtual_time(_record([*conversations(), *late], fleet))


async def _record(lines, fleet):
    loop, prompts = asyncio.get_running_loop(), Prompts(lines, "")
    engines, stepping, began = [Engine(each) for each in fleet], set(), loop.time()

    def step(engine):
        engine.end_step()
        stepping.discard(engine)
        if (seconds := engine.begin_step()) is not None:
            stepping.add(engine)
            loop.call_later(seconds, step, engine)

    async def send(index, each):
        await asyncio.sleep(each.timestamp / 1000)
        engine = min(engines, key=lambda one: (len(one.running) + len(one.waiting), random.random()))
        ended = asyncio.Event()

        def notify():
            each.total_ms = (loop.time() - began) * 1000 - each.timestamp
            each.first_token_ms = each.first_token_ms or each.total_ms

        prompt = prompts.text(index, each.input_length).encode()
        engine.add(sequence := Sequence(prompt, each.output_length, notify=notify, on_finished=ended.set))
        if engine not in stepping:
            step(engine)
        await ended.wait()
        each.endpoint, each.cached_tokens = engines.index(engine), sequence.cached_tokens
        each.cache_size, each.servers, each.scheduler = fleet[0].kv_tokens, len(fleet), "least-requests"

    await asyncio.gather(*(send(index, each) for index, each in enumerate(lines)))
    return lines


def changed(lines, **members):
    return [replace(each, **members) for each in lines]
