"""Replays workloads in real time through several routers side by side, each on its own simulated fleet."""

import argparse
import asyncio
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from benchmarks.chats import Chat
from benchmarks.checked_chat import Outcome, send_chat
from benchmarks.fleet import ServerSpec
from benchmarks.headroom import watch_headroom
from benchmarks.lanes import Lane, start_lanes
from benchmarks.processes import (
    RESULTS,
    BenchmarkError,
    Testbed,
    above_zero,
    progress,
    publish,
    run_benchmark,
)
from benchmarks.report import Score, plot, require_matplotlib, score, score_table
from benchmarks.routers import (
    PRESETS,
    PROXIES,
    REPLICATED_ROUTER_HELP,
    ROUTER_SYNTAX,
    Router,
    installed_peers,
    parse_router,
)
from benchmarks.workloads import WORKLOADS, Call, Scale, Workload, build_workload, trace_workload
from llmproxy.planning.replay.client import new_session

_WARM_UP_SHARE = 0.2
_REQUEST_TIMEOUT = 180


@dataclass
class _Replay:
    """One lane's copy of a workload."""

    lane: Lane
    outcomes: list[tuple[float, Outcome]] = field(default_factory=list)

    async def send(self, session: aiohttp.ClientSession, call: Call, chat: Chat) -> None:
        if call.server is None:
            outcome = await self.lane.send(session, chat)
            self.outcomes.append((call.at, outcome))
        else:
            await send_chat(session, self.lane.endpoints[call.server], chat)

    def score(self, measured_from: float) -> Score:
        warm_up = [outcome for at, outcome in self.outcomes if at < measured_from]
        measured = [outcome for at, outcome in self.outcomes if at >= measured_from]
        return score(self.lane.router.label, warm_up, measured)


async def _play(workload: Workload, replays: list[_Replay]) -> None:
    started = time.monotonic()
    order = random.Random(0)
    reporter = asyncio.create_task(_show_progress(workload, replays))
    try:
        async with new_session(_REQUEST_TIMEOUT) as session, asyncio.TaskGroup() as requests:
            for call in workload.calls:
                chat = call.chat()
                await asyncio.sleep(max(0, started + call.at - time.monotonic()))
                # No router is always the last to be sent its copy.
                for replay in order.sample(replays, len(replays)):
                    requests.create_task(replay.send(session, call, chat))
    finally:
        reporter.cancel()


async def _show_progress(workload: Workload, replays: list[_Replay]) -> None:
    started = time.monotonic()
    total = sum(call.server is None for call in workload.calls)
    while True:
        await asyncio.sleep(5)
        done = " ".join(str(len(replay.outcomes)) for replay in replays)
        elapsed = time.monotonic() - started
        progress(f"  {elapsed:3.0f} s of {workload.calls[-1].at:.0f}; answered, of {total}: {done}")


async def measure_workload(workload: Workload, routers: list[Router], seed: int) -> tuple[list[Score], str]:
    """Gives the scores, and the workload's section of the report."""
    if not workload.calls:
        raise BenchmarkError(f"{workload.name} has no request in so short a run; raise --duration")
    progress(workload.name)
    seconds = workload.calls[-1].at
    with Testbed() as testbed:
        lanes = await start_lanes(testbed, routers, [ServerSpec(speed) for speed in workload.speeds], seed)
        replays = [_Replay(lane) for lane in lanes]
        now = time.monotonic()
        watch = watch_headroom(testbed, now + _WARM_UP_SHARE * seconds, now + seconds)
        headroom, _ = await asyncio.gather(watch, _play(workload, replays))
    for lane in lanes:
        lane.show_failures()
    scores = [replay.score(_WARM_UP_SHARE * seconds) for replay in replays]
    facts = f"{len(replays[0].outcomes)} requests in {seconds:.0f} s. {headroom.describe()}"
    return scores, f"\n## {workload.name}\n\n{facts}\n\n{score_table(scores)}"


async def main(args: argparse.Namespace) -> int:
    require_matplotlib()
    scale = Scale(args.servers, args.duration, args.load, args.seed)
    routers = args.routers or [*map(Router, PRESETS), *installed_peers([*PROXIES, "dynamo"])]
    workloads = [build_workload(name, scale) for name in args.workloads or ([] if args.trace else WORKLOADS)]
    workloads += [trace_workload(path, scale) for path in args.trace]
    report = (
        f"# Routing\n\nEach router has {scale.servers} simulated servers of its own; "
        f"load {scale.load:g}, seed {scale.seed}. The first {_WARM_UP_SHARE:.0%} of a run warms the caches "
        "and counts only for failures.\n"
    )
    results = {}
    args.output.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        results[workload.name], section = await measure_workload(workload, routers, scale.seed)
        report += section
        # The files are written as the run goes, so that an interruption loses one workload at most.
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
        metavar=ROUTER_SYNTAX,
        help=f"{REPLICATED_ROUTER_HELP} (default: every preset and installed peer)",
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
