"""Measures a router's CPU per request and per streamed event, pinned to one core, under load from wrk."""

import argparse
import asyncio
import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.instant import EVENT, EVENT_SECONDS
from benchmarks.processes import (
    RESULTS,
    BenchmarkError,
    Program,
    Testbed,
    above_zero,
    find_program,
    progress,
    publish,
    run_benchmark,
    url_of,
)
from benchmarks.report import table
from benchmarks.routers import (
    ROUTER_HELP,
    Config,
    Replica,
    Router,
    installed_peers,
    parse_single_router,
    start_router,
)
from llmproxy.sim.settings import SimSettings

_ENDPOINTS = 4
_WARM_UP_SECONDS = 1.5
# Events are counted where they are sent, which is fair only if they also arrive.
_LEAST_DELIVERED = 0.9


@dataclass(frozen=True)
class Case:
    title: str
    prompt_bytes: int
    connections: int
    streamed: bool = False


CASES = (
    Case("1 KB request", 1000, 32),
    Case("100 KB request", 100_000, 32),
    Case("streamed event", 1000, 100, streamed=True),
)


async def _served(url: str, case: Case) -> int:
    async with aiohttp.request("GET", f"{url}/served") as reply:
        return int((await reply.json())["events" if case.streamed else "requests"])


def _start_load(testbed: Testbed, url: str, case: Case, seconds: float, cores: list[int]) -> Program:
    flags = ["-t1", f"-c{case.connections}", f"-d{math.ceil(seconds)}s", "--timeout", "60s"]
    script = ["-s", Path(__file__).with_suffix(".lua"), url, "--", SimSettings.model, case.prompt_bytes]
    return testbed.start("wrk", find_program("wrk"), *flags, *script, json.dumps(case.streamed), cores=cores)


async def start_rig(
    testbed: Testbed, router: Router, endpoints: int = _ENDPOINTS, config: Config | None = None
) -> tuple[Replica, str]:
    """Gives the router, with all its processes on one core, and a URL of the back end."""
    *others, own = sorted(os.sched_getaffinity(0))
    ports = [testbed.port() for _ in range(endpoints)]
    back_end = testbed.start("the back end", sys.executable, "-m", "benchmarks.instant", *ports, cores=others)
    await back_end.until_listening(ports[-1])
    [replica] = await start_router(testbed, router, [url_of(port) for port in ports], [own], config)
    return replica, url_of(ports[0])


async def measure_cpu(
    testbed: Testbed,
    replica: Replica,
    back_end: str,
    case: Case,
    seconds: float,
    cpu_seconds: Callable[[], float] | None = None,
) -> float:
    """Gives microseconds of CPU for each request or event, by default over all of the router's processes."""
    cpu_seconds = cpu_seconds or replica.program.cpu_seconds
    *others, _ = sorted(os.sched_getaffinity(0))
    count_at_start = await _served(back_end, case)
    load = _start_load(testbed, replica.url, case, _WARM_UP_SECONDS + seconds + 0.5, others)
    await asyncio.sleep(_WARM_UP_SECONDS)
    count_before = await _served(back_end, case)
    cpu_before = cpu_seconds()
    await asyncio.sleep(seconds)
    count = await _served(back_end, case)
    cpu = cpu_seconds()
    if await asyncio.to_thread(load.process.wait):
        raise load.failure("failed")
    summary = json.loads(load.log.read_text().splitlines()[-1])
    undelivered = case.streamed and summary["bytes"] < _LEAST_DELIVERED * (count - count_at_start) * len(
        EVENT
    )
    if summary["failures"] or undelivered or count == count_before:
        raise replica.program.failure(f"did not relay every {case.title} (wrk saw {summary})")
    return (cpu - cpu_before) / (count - count_before) * 1e6


def require_wrk_and_two_cores() -> None:
    find_program("wrk")
    if len(os.sched_getaffinity(0)) < 2:
        raise BenchmarkError("this run needs two cores: one for the router, and one for wrk and the back end")


async def _measure(router: Router, case: Case, seconds: float) -> float:
    with Testbed() as testbed:
        return await measure_cpu(testbed, *await start_rig(testbed, router), case, seconds)


def median_and_range(runs: list[float]) -> str:
    return f"{median(runs):.0f} ({min(runs):.0f} to {max(runs):.0f})"


async def main(args: argparse.Namespace) -> int:
    require_wrk_and_two_cores()
    routers = args.routers or [Router("balanced"), *installed_peers()]
    costs: defaultdict[tuple[Router, Case], list[float]] = defaultdict(list)
    # Routers take turns, so that a slow spell of the machine does not fall on one of them.
    for run in range(1, args.runs + 1):
        for case in CASES:
            for router in routers:
                costs[router, case].append(cost := await _measure(router, case, args.duration))
                progress(f"run {run} of {args.runs}: {router.label}: {cost:.0f} µs per {case.title}")
    rows = [[router.label, *(median_and_range(costs[router, case]) for case in CASES)] for router in routers]
    publish(
        args.output / "overhead.md",
        f"# Overhead\n\nMicroseconds of CPU on one core: the median and range of {args.runs} runs of "
        f"{args.duration:g} s. Requests come from {CASES[0].connections} connections as fast as they "
        f"are answered; {CASES[-1].connections} streams each carry "
        f"{1 / EVENT_SECONDS:.0f} events a second.\n\n"
        + table(["Router", *(f"Per {case.title}" for case in CASES)], rows),
    )
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    add = parser.add_argument
    add(
        "--routers",
        nargs="+",
        type=parse_single_router,
        help=f"{ROUTER_HELP} (default: balanced and installed peers)",
    )
    add("--runs", type=above_zero(int), default=3, help="default: %(default)s")
    add(
        "--duration",
        type=above_zero(float),
        default=5,
        help="seconds of each measurement (default: %(default)s)",
    )
    add("--output", type=Path, default=RESULTS, help="folder for overhead.md")
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
