"""Plays a crowd of agents through one lane, and scores it."""

import asyncio
import math
import random
import time
from dataclasses import dataclass

import aiohttp

from benchmarks.chats import Chat
from benchmarks.checked_chat import Ending, Outcome
from benchmarks.closed_loop import REQUEST_TIMEOUT, RETRY_SECONDS, Window, running
from benchmarks.crowd.agents import agent_turns
from benchmarks.fleet import ServerSpec
from benchmarks.headroom import Headroom, watch_headroom
from benchmarks.lanes import Lane, start_lanes
from benchmarks.processes import Testbed
from benchmarks.report import jain_fairness
from benchmarks.routers import Router
from llmproxy.planning.replay.client import new_session
from llmproxy.planning.replay.report import percentile

# Agents arrive over this share of the warm-up.
_ARRIVAL_SHARE = 0.3


@dataclass(frozen=True)
class CrowdScore:
    router: str
    turns_per_second: float
    median_wait: float
    worst_wait: float
    fairness: float
    hit_rate: float
    failures: int


class Crowd:
    def __init__(self, lane: Lane, window: Window, agents: int, tool_seconds: float, seed: int) -> None:
        self._lane = lane
        self._window = window
        self._tool_seconds = tool_seconds
        self._seed = seed
        self._turns = [0] * agents
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._waits: list[float] = []
        # This has the agents that are waiting for a first token, and since when.
        self._waiting: dict[int, float] = {}

    async def play_agent(self, session: aiohttp.ClientSession, number: int) -> None:
        """Runs until it is cancelled."""
        pauses = random.Random(f"{self._seed} pauses {number}")
        await asyncio.sleep(pauses.random() * _ARRIVAL_SHARE * (self._window.start - time.monotonic()))
        for chat in agent_turns(self._seed, number):
            while (outcome := await self._ask(session, number, chat)).ending is not Ending.WHOLE:
                await asyncio.sleep(RETRY_SECONDS)
            if time.monotonic() in self._window:
                self._turns[number] += 1
                self._prompt_tokens += outcome.prompt_tokens
                self._cached_tokens += outcome.cached_tokens
            await asyncio.sleep(pauses.expovariate(1 / self._tool_seconds))

    async def _ask(self, session: aiohttp.ClientSession, number: int, chat: Chat) -> Outcome:
        def on_tokens(count: int) -> None:
            now = time.monotonic()
            if now < self._window.end and number in self._waiting:
                since = self._waiting.pop(number)
                if now in self._window:
                    self._waits.append(now - since)

        # A retry goes on with the wait of the request that failed.
        self._waiting.setdefault(number, time.monotonic())
        return await self._lane.send(session, chat, on_tokens=on_tokens, agent=number)

    def score(self) -> CrowdScore:
        # A wait that is still open counts with its length so far, or starving an agent would not show.
        end = self._window.end
        waits = self._waits + [end - since for since in self._waiting.values() if since < end]
        return CrowdScore(
            self._lane.router.label,
            turns_per_second=sum(self._turns) / self._window.seconds,
            median_wait=percentile(waits, 0.5),
            worst_wait=percentile(waits, 1),
            fairness=jain_fairness(self._turns),
            hit_rate=self._cached_tokens / (self._prompt_tokens or math.nan),
            failures=self._lane.failures.total(),
        )


async def measure_crowd(
    routers: list[Router],
    servers: list[ServerSpec],
    agents: int,
    seconds: float,
    tool_seconds: float,
    seed: int,
) -> tuple[list[CrowdScore], Headroom]:
    with Testbed() as testbed:
        lanes = await start_lanes(testbed, routers, servers, seed)
        window = Window.after_warm_up(seconds)
        crowds = [Crowd(lane, window, agents, tool_seconds, seed) for lane in lanes]
        async with (
            new_session(REQUEST_TIMEOUT) as session,
            running(crowd.play_agent(session, number) for number in range(agents) for crowd in crowds),
        ):
            headroom = await watch_headroom(testbed, window.start, window.end)
    for lane in lanes:
        lane.show_failures()
    return [crowd.score() for crowd in crowds], headroom
