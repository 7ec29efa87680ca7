"""Compares `serve --workers` with one process: in routing, in a crowd, and in CPU over all the processes."""

import argparse
import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import linear_regression, median

import psutil

from benchmarks.crowd.report import crowd_table
from benchmarks.crowd.run import measure_crowd
from benchmarks.fleet import ServerSpec
from benchmarks.overhead import (
    CASES,
    Case,
    measure_cpu,
    median_and_range,
    require_wrk_and_two_cores,
    start_rig,
)
from benchmarks.processes import RESULTS, Testbed, above_zero, progress, publish, run_benchmark
from benchmarks.report import table
from benchmarks.routers import Router
from benchmarks.routing import measure_workload
from benchmarks.workloads import WORKLOADS, Scale, build_workload

_COMPARED = 3
_SIZES = (1, 2, _COMPARED, 4, 8)
_ROUTING_TARGET = 0.10
_CROWD_FLEET = [ServerSpec(kv_tokens=300_000)] * 4
_TOOL_SECONDS = 2
_FLEET_SIZES = (8, 256)
_KEYS = 1000


def _router(workers: int) -> Router:
    return Router("balanced", flags=("--workers", str(workers)))


def _verdict(what: str, one: float, several: float, target: float, *, more_is_better: bool = False) -> str:
    change = several / one - 1
    is_met = (-change if more_is_better else change) <= target
    result = "met" if is_met else "missed"
    return f"{what}: {change:+.0%} with {_COMPARED} workers; the target of {target:.0%} is {result}.\n"


async def _first_token(args: argparse.Namespace) -> str:
    report = ""
    for name in args.workloads:
        workload = build_workload(name, Scale(seconds=args.routing_seconds, seed=args.seed))
        (one, several), section = await measure_workload(
            workload, [_router(1), _router(_COMPARED)], args.seed
        )
        verdict = _verdict("Mean time to first token", one.mean_ttft, several.mean_ttft, _ROUTING_TARGET)
        report += f"{section}\n{verdict}"
    return report


async def _crowd(args: argparse.Namespace) -> str:
    routers = [_router(1), _router(_COMPARED)]
    scores, headroom = await measure_crowd(
        routers, _CROWD_FLEET, args.agents, args.crowd_seconds, _TOOL_SECONDS, args.seed
    )
    one, several = (score.turns_per_second for score in scores)
    verdict = _verdict("Turns a second", one, several, _ROUTING_TARGET, more_is_better=True)
    return (
        f"\n## A crowd of {args.agents} agents\n\n{headroom.describe()}\n\n{crowd_table(scores)}\n{verdict}"
    )


async def _cpu(args: argparse.Namespace) -> str:
    require_wrk_and_two_cores()
    sizes = sorted({1, _COMPARED, *args.sizes})
    costs: defaultdict[tuple[int, Case], list[float]] = defaultdict(list)
    # The sizes take turns, so that a slow spell of the machine does not fall on one of them.
    for run in range(1, args.runs + 1):
        for size in sizes:
            with Testbed() as testbed:
                replica, back_end = await start_rig(testbed, _router(size), args.endpoints)
                for case in CASES:
                    cost = await measure_cpu(testbed, replica, back_end, case, args.cpu_seconds)
                    costs[size, case].append(cost)
                    progress(f"run {run} of {args.runs}: {size} workers: {cost:.0f} µs per {case.title}")
    medians = {key: median(runs) for key, runs in costs.items()}
    rows = [[size, *(median_and_range(costs[size, case]) for case in CASES)] for size in sizes]
    slopes = [linear_regression(sizes, [medians[size, case] for size in sizes]).slope for case in CASES]
    rows.append(["Each further worker adds", *(f"{slope:.1f}" for slope in slopes)])
    return (
        f"\n## CPU\n\nMicroseconds, summed over the workers and their dispatcher, on one core: the "
        f"median and range of {args.runs} runs of {args.cpu_seconds:g} s, {args.endpoints} endpoints.\n\n"
        f"{table(['Workers', *(f'Per {case.title}' for case in CASES)], rows)}"
    )


async def _dispatcher(args: argparse.Namespace) -> str:
    """All requests pass through the dispatcher, so its own cost is the ceiling of a machine."""
    require_wrk_and_two_cores()
    cases = [case for case in CASES if not case.streamed]
    rows = []
    for endpoints in _FLEET_SIZES:
        with Testbed() as testbed:
            replica, back_end = await start_rig(testbed, _router(2), endpoints)
            own = partial(_cpu_seconds, psutil.Process(replica.program.process.pid))
            costs = [await measure_cpu(testbed, replica, back_end, c, args.cpu_seconds, own) for c in cases]
        rows.append([endpoints, *(f"{cost:.0f}" for cost in costs)])
    head = ["Endpoints", *(f"Per {case.title}" for case in cases)]
    return f"\n## The dispatcher\n\nMicroseconds of its own CPU, with two workers.\n\n{table(head, rows)}"


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def _idle(args: argparse.Namespace) -> str:
    require_wrk_and_two_cores()
    keys = [{"name": f"team-{n}", "key": f"secret-{n}", "tokens_per_day": 10**6} for n in range(_KEYS)]
    rows = []
    for size in (1, max(args.sizes)):
        with Testbed() as testbed:
            replica, _ = await start_rig(testbed, _router(size), config={"auth": {"keys": keys}})
            await asyncio.sleep(1)
            before = replica.program.cpu_seconds()
            await asyncio.sleep(2 * args.cpu_seconds)
            share = (replica.program.cpu_seconds() - before) / (2 * args.cpu_seconds)
            memory = sum(member.memory_full_info().pss for member in replica.program.family())
        rows.append([size, f"{share:.1%}", f"{memory / 1e6:.0f}"])
    head = ["Workers", "Share of a core", "Memory (MB)"]
    return f"\n## Without requests\n\nThe gateway has {_KEYS} keys.\n\n{table(head, rows)}"


_PARTS: dict[str, Callable[[argparse.Namespace], Awaitable[str]]] = {
    "first-token": _first_token,
    "crowd": _crowd,
    "cpu": _cpu,
    "dispatcher": _dispatcher,
    "idle": _idle,
}


async def main(args: argparse.Namespace) -> int:
    report = f"# Workers\n\nThe servers are simulated; seed {args.seed}.\n"
    for part in args.only or _PARTS:
        progress(part)
        report += await _PARTS[part](args)
    publish(args.output / "workers.md", report)
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workers", description=__doc__)
    add = parser.add_argument
    default = "default: %(default)s"
    add("--only", nargs="+", choices=list(_PARTS), help="default: all")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=[next(iter(WORKLOADS))], help=default)
    add("--routing-seconds", type=above_zero(float), default=20, help=default)
    add("--agents", type=above_zero(int), default=72, help=default)
    add("--crowd-seconds", type=above_zero(float), default=60, help=default)
    add(
        "--sizes",
        nargs="+",
        type=above_zero(int),
        default=_SIZES,
        help=f"numbers of workers for CPU; {default}",
    )
    add("--endpoints", type=above_zero(int), default=4, help=f"for CPU; {default}")
    add("--cpu-seconds", type=above_zero(float), default=2, help=default)
    add("--runs", type=above_zero(int), default=1, help=f"of each CPU measurement; {default}")
    add("--seed", type=int, default=1)
    add("--output", type=Path, default=RESULTS, help="folder for workers.md")
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
