"""Runs crowds of tool-using agents through several routers side by side, each on its own simulated fleet.

An agent sends its history, waits for the reply, runs a tool, and sends the longer history. Once the
histories outgrow the caches, agents evict each other's. The default routers are `balanced` and the peers.
"""

import argparse

from benchmarks.closed_loop import (
    add_common_arguments,
    describe_setup,
    fleet_of,
)
from benchmarks.crowd.agents import LONGEST_REQUEST
from benchmarks.crowd.report import crowd_table, plot_crowd
from benchmarks.crowd.run import measure_crowd
from benchmarks.processes import BenchmarkError, above_zero, progress, publish, run_benchmark
from benchmarks.report import require_matplotlib
from benchmarks.routers import PEERS, Router, installed_peers


async def main(args: argparse.Namespace) -> int:
    require_matplotlib()
    if args.kv_tokens < LONGEST_REQUEST:
        raise BenchmarkError(f"--kv-tokens must be at least {LONGEST_REQUEST}, to hold the longest request")
    report = (
        f"# Crowd\n\n{describe_setup(args)} A tool takes {args.tool_seconds:g} s on average. A wait lasts "
        "until the first token, and fairness is Jain's index of the agents' turns.\n"
    )
    routers = args.routers or [Router("balanced"), *installed_peers(PEERS)]
    results = {}
    args.output.mkdir(parents=True, exist_ok=True)
    for agents in args.agents:
        progress(f"{agents} agents, for {args.duration:g} s")
        results[agents], headroom = await measure_crowd(
            routers, fleet_of(args), agents, args.duration, args.tool_seconds, args.seed
        )
        report += f"\n## {agents} agents\n\n{headroom.describe()}\n\n{crowd_table(results[agents])}"
        # The files are written as the run goes, so that an interruption loses one crowd at most.
        (args.output / "crowd.md").write_text(report)
        plot_crowd(results, args.output / "crowd.png")
    publish(args.output / "crowd.md", report + "\n![Throughput against agents](crowd.png)\n")
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.crowd", description=__doc__)
    add = parser.add_argument
    add(
        "--agents",
        nargs="+",
        type=above_zero(int),
        default=[24, 48, 72, 96, 144],
        help="the size of each crowd, in turn (default: %(default)s)",
    )
    add(
        "--tool-seconds",
        type=above_zero(float),
        default=2,
        help="mean time between a reply and the next turn (default: %(default)s)",
    )
    add_common_arguments(parser, seconds=160, kv_tokens=300_000)
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
