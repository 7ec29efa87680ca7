"""Measures how the proxy's cost grows, against its targets. Exits with 1 if one is missed."""

import argparse
import time
from types import MappingProxyType

from benchmarks.growth import decision, polling, requests, sessions, start, streams
from benchmarks.growth.rig import Rig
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
    }
)


async def main(args: argparse.Namespace) -> int:
    figures = []
    for name in args.cases or _CASES:
        started = time.monotonic()
        with Rig() as rig:
            figures += [(name, figure) for figure in await _CASES[name](rig, args.duration)]
        progress(f"{name}: took {time.monotonic() - started:.0f} s")
    rows = [[f"{name}: {figure.what}", *figure.cells()] for name, figure in figures]
    print(table(["Case", "Measured", "Target", "Met"], rows), end="")
    return int(any(figure.missed for _, figure in figures))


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
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
