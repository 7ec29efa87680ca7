"""Measures what seeing the real cache gains: KV events under outside traffic, and data-parallel ranks.

Each case sends the same requests at the same times through two proxies, each with its own simulated fleet.
"""

import argparse
import asyncio
import gc
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

import aiohttp

from benchmarks.chats import Chat
from benchmarks.checked_chat import Outcome, send_chat
from benchmarks.closed_loop import REQUEST_TIMEOUT, WARM_UP_SHARE, Window
from benchmarks.fleet import ServerSpec
from benchmarks.headroom import watch_headroom
from benchmarks.pools import Pool, Setup, start_pool
from benchmarks.processes import (
    RESULTS,
    BenchmarkError,
    Testbed,
    above_zero,
    progress,
    publish,
    run_benchmark,
)
from benchmarks.report import score, score_table
from benchmarks.workloads import Call, Scale, build_workload
from llmproxy.planning.replay.client import new_session

_RANKS = 4
_SMALL_CACHE = 150_000


def _with_and_without_events(kv_tokens: int, engines: int) -> list[Setup]:
    servers = [ServerSpec(kv_tokens=kv_tokens, kv_events=True)] * engines
    return [
        Setup("kv_events: false", servers, {"kv_events": False}),
        Setup("kv_events: true", servers, {"kv_events": True}),
    ]


def _with_and_without_ranks(engines: int) -> list[Setup]:
    """The proxy cannot be told to ignore ranks, so the blind one gets servers that report one engine."""
    server = ServerSpec(ranks=_RANKS)
    return [
        Setup("blind to ranks", [replace(server, hide_ranks=True)] * (engines // _RANKS), {}),
        Setup("aware of ranks", [server] * (engines // _RANKS), {}),
    ]


@dataclass(frozen=True)
class Case:
    summary: str
    workload: str
    # This takes the number of engines in a fleet.
    setups: Callable[[int], list[Setup]]


CASES: Mapping[str, Case] = MappingProxyType(
    {
        "outside-bursts": Case(
            "Chat, while a quarter of the servers take bursts that bypass the proxy. Each cache holds "
            f"{ServerSpec.kv_tokens:,} tokens.",
            "outside-bursts",
            partial(_with_and_without_events, ServerSpec.kv_tokens),
        ),
        "outside-batch": Case(
            "Agents, while a batch job that bypasses the proxy fills each server's cache in turn. Each cache "
            f"holds {_SMALL_CACHE:,} tokens.",
            "outside-batch",
            partial(_with_and_without_events, _SMALL_CACHE),
        ),
        "ranks": Case(f"Chat, on servers of {_RANKS} ranks each.", "chat", _with_and_without_ranks),
    }
)


async def _sees_what_it_should(pool: Pool) -> bool:
    """A proxy that did not follow the events or the ranks would make the comparison an empty one."""
    server = pool.setup.servers[0]
    source = "events" if pool.setup.pool.get("kv_events") else "estimate"
    ranks = server.ranks if server.ranks > 1 and not server.hide_ranks else 0
    endpoints = await pool.endpoints()
    return all(each["cache_source"] == source and len(each["ranks"]) == ranks for each in endpoints)


async def _play(calls: list[Call], pools: list[Pool]) -> dict[str, list[tuple[float, Outcome]]]:
    """Gives each setup's outcomes, with the times at which their requests were due."""
    outcomes: dict[str, list[tuple[float, Outcome]]] = {pool.setup.name: [] for pool in pools}

    async def send(session: aiohttp.ClientSession, pool: Pool, call: Call, chat: Chat) -> None:
        if call.server is None:
            outcome = await pool.lane.send(session, chat)
            outcomes[pool.setup.name].append((call.at, outcome))
        else:
            await send_chat(session, pool.lane.endpoints[call.server], chat)

    started = time.monotonic()
    order = random.Random(0)
    async with new_session(REQUEST_TIMEOUT) as session, asyncio.TaskGroup() as requests:
        for call in calls:
            chat = call.chat()
            await asyncio.sleep(max(0, started + call.at - time.monotonic()))
            # Neither proxy is always the last to be sent its copy.
            for pool in order.sample(pools, len(pools)):
                requests.create_task(send(session, pool, call, chat))
    return outcomes


async def measure(case: Case, scale: Scale) -> str:
    calls = build_workload(case.workload, scale).calls
    with Testbed() as testbed:
        pools = [await start_pool(testbed, setup) for setup in case.setups(scale.servers)]
        # With many requests open, a collection takes long enough to count as the proxies' latency.
        gc.disable()
        testbed.callback(gc.enable)
        window = Window.after_warm_up(scale.seconds)
        headroom, outcomes = await asyncio.gather(
            watch_headroom(testbed, window.start, window.end), _play(calls, pools)
        )
        for pool in pools:
            pool.lane.show_failures()
            if not await _sees_what_it_should(pool):
                raise BenchmarkError(f"'{pool.setup.name}' did not see the cache as its name says")
    measured_from = WARM_UP_SHARE * scale.seconds
    scores = []
    for name, results in outcomes.items():
        warm_up = [outcome for at, outcome in results if at < measured_from]
        scores.append(score(name, warm_up, [outcome for at, outcome in results if at >= measured_from]))
    before, after = scores
    return (
        f"{case.summary} {len(outcomes[after.router])} requests. {headroom.describe()}\n\n"
        f"{score_table(scores)}\n"
        f"The second row has {after.mean_ttft / before.mean_ttft:.2f} of the first's mean time to first "
        f"token, and {after.p99_ttft / before.p99_ttft:.2f} of its p99.\n"
    )


async def main(args: argparse.Namespace) -> int:
    scale = Scale(args.engines, args.duration, args.load, args.seed)
    report = (
        f"# Seeing the cache\n\nEach proxy has {scale.servers} simulated engines of its own; load "
        f"{scale.load:g}, seed {scale.seed}. A case takes {scale.seconds:g} s, and its first "
        f"{WARM_UP_SHARE:.0%} count only for failures.\n"
    )
    for name in args.cases:
        progress(f"{name}: {scale.seconds:g} s")
        report += f"\n## {name}\n\n{await measure(CASES[name], scale)}"
    publish(args.output / "cache.md", report)
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="default: all")
    add("--engines", type=above_zero(int), default=8, help="servers, or ranks in all (default: %(default)s)")
    add("--duration", type=above_zero(float), default=48, help="seconds of a case (default: %(default)s)")
    add("--load", type=above_zero(float), default=Scale.load, help="multiplies the request rate")
    add("--seed", type=int, default=Scale.seed)
    add("--output", type=Path, default=RESULTS, help="folder for cache.md")
    args = parser.parse_args(words)
    if "ranks" in args.cases and args.engines % _RANKS:
        parser.error(f"--engines must be a multiple of {_RANKS}, which is the number of a server's ranks")
    return args


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
