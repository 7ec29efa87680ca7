"""Replays workloads in real time through several routers side by side, each on its own simulated fleet."""

import argparse
import asyncio
import gc
import importlib.util
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.chats import Chat
from benchmarks.client import Ending, Outcome, new_session, send_chat
from benchmarks.fleet import start_fleet
from benchmarks.processes import (
    RESULTS,
    BenchmarkError,
    Testbed,
    above_zero,
    progress,
    publish,
    run_benchmark,
)
from benchmarks.report import Score, percentile, plot, score, score_table
from benchmarks.routers import (
    PRESETS,
    ROUTER_HELP,
    Replica,
    Router,
    installed_peers,
    parse_router,
    start_router,
)
from benchmarks.traces import read_trace
from benchmarks.workloads import WORKLOADS, Call, Scale, Workload, build_workload

_WARM_UP_SHARE = 0.2
_REQUEST_TIMEOUT = 180
# Some peers serve their first completion before they have registered every server.
_SETTLE_SECONDS = 2
_LATE_SECONDS = 0.05


@dataclass
class _Lane:
    """One router with its fleet."""

    router: Router
    replicas: list[Replica]
    endpoints: list[str]
    # Seeded alike in every lane, so that routers with as many replicas get the same spread.
    spread: random.Random
    outcomes: list[tuple[float, Outcome]] = field(default_factory=list)

    async def send(self, session: aiohttp.ClientSession, call: Call, chat: Chat) -> None:
        if call.server is not None:
            await send_chat(session, self.endpoints[call.server], chat)
            return
        outcome = await send_chat(session, self.spread.choice(self.replicas).url, chat)
        self.outcomes.append((call.at, outcome))

    def score(self, measured_from: float) -> Score:
        failures = Counter(
            outcome.detail for _, outcome in self.outcomes if outcome.ending is not Ending.WHOLE
        )
        for detail, count in failures.most_common(3):
            progress(f"  {self.router.label}: {count} failed: {detail}")
        warm_up = [outcome for at, outcome in self.outcomes if at < measured_from]
        return score(
            self.router.label, warm_up, [outcome for at, outcome in self.outcomes if at >= measured_from]
        )


async def _start_lane(testbed: Testbed, router: Router, workload: Workload, seed: int) -> _Lane:
    endpoints = await start_fleet(testbed, workload.speeds)
    return _Lane(router, await start_router(testbed, router, endpoints), endpoints, random.Random(seed))


async def _replay(workload: Workload, lanes: list[_Lane]) -> list[float]:
    """Gives how late each call was sent, which shows whether this machine kept up."""
    lateness, started, order = [], time.monotonic(), random.Random(0)
    reporter = asyncio.create_task(_show_progress(workload, lanes))
    try:
        async with new_session(_REQUEST_TIMEOUT) as session, asyncio.TaskGroup() as requests:
            for call in workload.calls:
                chat = call.chat()
                await asyncio.sleep(max(0, started + call.at - time.monotonic()))
                lateness.append(max(0, time.monotonic() - started - call.at))
                # No router is always the last to be sent its copy.
                for lane in order.sample(lanes, len(lanes)):
                    requests.create_task(lane.send(session, call, chat))
    finally:
        reporter.cancel()
    return lateness


async def _show_progress(workload: Workload, lanes: list[_Lane]) -> None:
    started, total = time.monotonic(), sum(call.server is None for call in workload.calls)
    while True:
        await asyncio.sleep(5)
        done = " ".join(str(len(lane.outcomes)) for lane in lanes)
        elapsed = time.monotonic() - started
        progress(f"  {elapsed:3.0f} s of {workload.calls[-1].at:.0f}; answered, of {total}: {done}")


async def _race(workload: Workload, routers: list[Router], seed: int) -> tuple[list[Score], str]:
    """Gives the scores, and the workload's section of the report."""
    if not workload.calls:
        raise BenchmarkError(f"{workload.name} has no request in so short a run; raise --duration")
    progress(f"{workload.name}: starting {'; '.join(router.label for router in routers)}")
    with Testbed() as testbed:
        lanes = [await _start_lane(testbed, router, workload, seed) for router in routers]
        await asyncio.sleep(_SETTLE_SECONDS)
        # A collection that walked the whole workload would count as the routers' latency.
        gc.collect()
        gc.freeze()
        late = percentile(await _replay(workload, lanes), 0.99)
    seconds = workload.calls[-1].at
    scores = [lane.score(_WARM_UP_SHARE * seconds) for lane in lanes]
    facts = f"{len(lanes[0].outcomes)} requests in {seconds:.0f} s; "
    facts += f"99% were sent within {late * 1000:.0f} ms of their time."
    if late > _LATE_SECONDS:
        facts += " **The machine did not keep up: run fewer routers or servers at once.**"
    return scores, f"\n## {workload.name}\n\n{facts}\n\n{score_table(scores)}"


async def main(args: argparse.Namespace) -> int:
    if not importlib.util.find_spec("matplotlib"):
        raise BenchmarkError("the plot needs matplotlib: pip install -r benchmarks/requirements.txt")
    scale = Scale(args.servers, args.duration, args.load, args.seed)
    routers = args.routers or [*map(Router, PRESETS), *installed_peers()]
    workloads = [build_workload(name, scale) for name in args.workloads or ([] if args.trace else WORKLOADS)]
    workloads += [read_trace(path, scale) for path in args.trace]
    report = (
        f"# Routing\n\nEach router has {scale.servers} simulated servers of its own; "
        f"load {scale.load:g}, seed {scale.seed}. The first {_WARM_UP_SHARE:.0%} of a run warms the caches "
        "and counts only for failures.\n"
    )
    results = {}
    args.output.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        results[workload.name], section = await _race(workload, routers, scale.seed)
        report += section
        # Written as the run goes, so that an interruption loses one workload at most.
        (args.output / "routing.md").write_text(report)
        plot(results, args.output / "routing.png")
    publish(args.output / "routing.md", report + "\n![Latency by router](routing.png)\n")
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing", description=__doc__)
    add = parser.add_argument
    add(
        "--routers",
        nargs="+",
        type=parse_router,
        metavar="NAME[@N][+state]",
        help=f"{ROUTER_HELP}; @N spreads requests at random over N replicas, and +state gives them one "
        "Valkey (default: every preset and installed peer)",
    )
    add("--workloads", nargs="+", choices=list(WORKLOADS), help="default: all, or none with --trace")
    add("--trace", action="append", default=[], type=Path, help="a Mooncake-format .jsonl or .gz; repeatable")
    add("--servers", type=above_zero(int), default=Scale.servers, help="in each fleet (default: %(default)s)")
    add("--duration", type=above_zero(float), default=Scale.seconds, help="seconds (default: %(default)s)")
    add("--load", type=above_zero(float), default=Scale.load, help="multiplies the request rate")
    add("--seed", type=int, default=Scale.seed)
    add("--output", type=Path, default=RESULTS, help="folder for routing.md and routing.png")
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
