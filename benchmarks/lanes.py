"""Routers side by side, each in front of a simulated fleet of its own."""

import asyncio
import gc
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from benchmarks.chats import Chat
from benchmarks.checked_chat import Ending, Outcome, send_chat
from benchmarks.fleet import ServerSpec, start_fleet
from benchmarks.processes import Testbed, progress
from benchmarks.routers import Config, Replica, Router, start_router
from llmproxy.planning.replay.client import bearer

# Some peers serve their first completion before they have registered every server.
_SETTLE_SECONDS = 2
_DYNAMO_SETTLE_SECONDS = 15
_MAX_DETAILS = 100


@dataclass
class Lane:
    router: Router
    replicas: list[Replica]
    endpoints: list[str]
    # Every lane has the same seed, so that routers with as many replicas get the same spread.
    spread: random.Random
    failures: Counter[str] = field(default_factory=Counter)

    async def send(
        self,
        session: aiohttp.ClientSession,
        chat: Chat,
        key: str | None = None,
        on_tokens: Callable[[int], None] | None = None,
        agent: int = 0,
    ) -> Outcome:
        url = self.spread.choice(self.replicas).url
        headers = bearer(key) | self.router.headers_of(agent)
        # Dynamo writes its own events and counts its own tokens, so only its text can be checked.
        outcome = await send_chat(session, url, chat, headers, on_tokens, only_text=self.router.is_dynamo)
        if outcome.ending is not Ending.WHOLE:
            has_room = outcome.detail in self.failures or len(self.failures) < _MAX_DETAILS
            self.failures[outcome.detail if has_room else "other reasons"] += 1
        return outcome

    def show_failures(self) -> None:
        for detail, count in self.failures.most_common(3):
            progress(f"  {self.router.label}: {count} failed: {detail}")


async def start_lanes(
    testbed: Testbed,
    routers: list[Router],
    servers: list[ServerSpec],
    seed: int,
    config: Config | None = None,
) -> list[Lane]:
    progress(f"  starting {'; '.join(router.label for router in routers)}")
    lanes = []
    for router in routers:
        endpoints = await start_fleet(testbed, servers)
        replicas = await start_router(
            testbed, router, endpoints, config=config, kv_tokens=servers[0].kv_tokens
        )
        lanes.append(Lane(router, replicas, endpoints, random.Random(seed)))
    await asyncio.sleep(
        _DYNAMO_SETTLE_SECONDS if any(each.is_dynamo for each in routers) else _SETTLE_SECONDS
    )
    # With thousands of requests open, a collection takes long enough to count as the routers' latency.
    gc.collect()
    gc.disable()
    testbed.callback(gc.enable)
    return lanes
