"""Measures the error of `llmproxy plan`: it plans from a recording, and runs the fleets that it foretold.

Give it six servers with --backend, each of which serves the model `demo`, or it starts simulated ones. The
runs take turns on the same servers, and each has text of its own.
"""

import argparse
import asyncio
import json
import random
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.fleet import ServerSpec, start_fleet
from benchmarks.processes import BenchmarkError, Testbed, above_zero, progress, run_benchmark
from benchmarks.routers import Router, start_router
from llmproxy.cli.tables import table

_BLOCK_TOKENS = 16
_SYSTEM_PROMPTS = 3
_MEAN_TURNS = 5


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    add, number, whole = parser.add_argument, above_zero(float), above_zero(int)
    add("--backend", action="append", metavar="URL", help="a server to record on; repeat it")
    add("--fewer", type=whole, default=4, help="the other size of fleet (default: %(default)s)")
    add("--record-with", default="balanced", help="the recording's scheduler (default: %(default)s)")
    add("--keep", type=Path, metavar="FILE", help="keep the recording in this new file")
    add("--seconds", type=number, default=120, help="of each run (default: %(default)s)")
    add("--rate", type=number, default=6, help="requests a second (default: %(default)s)")
    add("--system", type=whole, default=2000, help="tokens of a system prompt (default: %(default)s)")
    add("--turn", type=whole, default=800, help="mean tokens that a turn adds (default: %(default)s)")
    add("--reply", type=whole, default=60, help="mean tokens of a reply (default: %(default)s)")
    add("--context", type=whole, default=16_000, help="tokens that end a conversation (default: %(default)s)")
    return parser.parse_args()


def _conversations(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    draws, start = random.Random(1), 0.0
    system_blocks = args.system // _BLOCK_TOKENS
    new_ids = count(_SYSTEM_PROMPTS * system_blocks)
    for conversation in count():
        at = start = start + draws.expovariate(args.rate / _MEAN_TURNS)
        if start > args.seconds:
            return
        first = draws.randrange(_SYSTEM_PROMPTS) * system_blocks
        ids = list(range(first, first + system_blocks))
        for _ in range(draws.randrange(1, 2 * _MEAN_TURNS)):
            ids += [next(new_ids) for _ in range(1 + int(draws.expovariate(_BLOCK_TOKENS / args.turn)))]
            if at > args.seconds or len(ids) * _BLOCK_TOKENS > args.context:
                break
            yield {
                "timestamp": at * 1000,
                "input_length": len(ids) * _BLOCK_TOKENS,
                "output_length": draws.randint(2, max(2 * args.reply - 2, 2)),
                "hash_ids": list(ids),
                "conversation": conversation,
            }
            at += draws.uniform(4, 12)


async def _llmproxy(*arguments: object) -> Any:
    command = (sys.executable, "-m", "llmproxy", *map(str, arguments), "--json")
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if not output:
        raise BenchmarkError(f"llmproxy {arguments[0]} ended with code {process.returncode}")
    return json.loads(output)


async def _measure(trace: Path, router: Router, backends: list[str]) -> float:
    """Gives the mean time to first token, as a client sees it."""
    progress(f"Running {router.name} on {len(backends)} servers")
    with Testbed() as testbed:
        (replica,) = await start_router(testbed, router, backends)
        report = await _llmproxy("replay", trace, "--url", replica.url, "--block-size", _BLOCK_TOKENS)
    if report["errors"]:
        raise BenchmarkError(f"requests failed: {report['errors_by_kind']}")
    return float(report["ttft"]["mean"])


async def _main(args: argparse.Namespace) -> int:
    if args.keep and args.keep.exists():
        raise BenchmarkError(f"{args.keep} exists already")
    with Testbed() as testbed:
        folder = testbed.folder()
        trace, recording = folder / "trace.jsonl", (args.keep or folder / "recording.jsonl").absolute()
        trace.write_text("".join(f"{json.dumps(line)}\n" for line in _conversations(args)))
        backends = args.backend or await start_fleet(testbed, [ServerSpec(0.2, 100_000)] * 6)
        recorder = Router(args.record_with, flags=("--record", str(recording)))
        measured = {(args.record_with, len(backends)): await _measure(trace, recorder, backends)}
        plan = await _llmproxy("plan", recording, "--servers", args.fewer, len(backends))
        if not plan["rows"]:
            raise BenchmarkError(plan["answer"])
        rows = [("Router", "Servers", "Measured", "Foretold", "Error")]
        for row in plan["rows"]:
            name, size = "balanced" if row["router"] == "llmproxy" else "nginx", row["servers"]
            mean = measured.get((name, size)) or await _measure(trace, Router(name), backends[:size])
            foretold = row["ttft_mean"]
            rows.append((name, size, f"{mean:.3f} s", f"{foretold:.3f} s", f"{foretold / mean - 1:+.0%}"))
    print(table(rows))
    return 0


if __name__ == "__main__":
    sys.exit(run_benchmark(_main(_arguments())))
