"""Measures how the proxy's cost grows, against its targets. Exits with 1 if one is missed."""

import argparse
import asyncio
import time
from types import MappingProxyType

from benchmarks.growth import (
    bad_clients,
    decision,
    full_core,
    kv_events,
    model_lists,
    polling,
    requests,
    sessions,
    start,
    streams,
    waiters,
)
from benchmarks.growth.rig import Figure, Rig
from benchmarks.processes import above_zero, progress, run_benchmark
from benchmarks.report import table

_CASES = MappingProxyType(
    {
        "decision": decision.measure,
        "polling": polling.measure,
        "streams": streams.measure,
        "sessions": sessions.measure,
        "prompt-size": requests.measure_prompt_size,
        "latency": requests.measure_latency,
        "start": start.measure,
        "model-lists": model_lists.measure,
        "kv-events": kv_events.measure,
        "waiters": waiters.measure,
        "bad-clients": bad_clients.measure,
        "full-core": full_core.measure,
    }
)


async def main(args: argparse.Namespace) -> int:
    figures = []
    for name in args.cases or _CASES:
        started = time.monotonic()
        figures += [(name, figure) for figure in await _run_case(name, args)]
        progress(f"{name}: took {time.monotonic() - started:.0f} s")
    rows = [[f"{name}: {figure.what}", *figure.cells()] for name, figure in figures]
    print(table(["Case", "Measured", "Target", "Met"], rows), end="")
    return int(any(figure.missed for _, figure in figures))


async def _run_case(name: str, args: argparse.Namespace) -> list[Figure]:
    """A case that passes a cap is stopped and counts as missed, and the other cases still run."""
    with Rig(args.scale) as rig:
        case = asyncio.create_task(_CASES[name](rig, args.duration))
        guard = asyncio.create_task(rig.until_memory_passes(args.max_memory))
        try:
            done, _ = await asyncio.wait(
                (case, guard), timeout=args.max_time, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            case.cancel()
            guard.cancel()
            await asyncio.gather(case, guard, return_exceptions=True)
    if case in done:
        return case.result()
    if guard in done:
        return [Figure("stopped at the cap on memory", guard.result(), "MB", args.max_memory)]
    return [Figure("stopped at the cap on time", args.max_time, "s", args.max_time)]


def _case(name: str) -> str:
    if name not in _CASES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_CASES)}")
    return name


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", type=_case, metavar="CASE", help=f"{', '.join(_CASES)} (default: all)")
    add(
        "--duration",
        type=above_zero(float),
        default=6,
        help="seconds of each timed measurement (default: %(default)s)",
    )
    add(
        "--scale",
        type=above_zero(int),
        default=1,
        help="multiplies the endpoints, streams, sessions, prompts and bad clients (default: %(default)s)",
    )
    add(
        "--max-memory",
        type=above_zero(float),
        default=6000,
        help="MB that all programs of a case may take (default: %(default)s)",
    )
    add(
        "--max-time",
        type=above_zero(float),
        default=600,
        help="seconds that a case may take (default: %(default)s)",
    )
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
