"""What the crowd and flood benchmarks share: their options, and a run of clients that never stop."""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fleet import ServerSpec
from benchmarks.processes import RESULTS, above_zero
from benchmarks.routers import REPLICATED_ROUTER_HELP, ROUTER_SYNTAX, parse_router

WARM_UP_SHARE = 0.25
REQUEST_TIMEOUT = 900  # Schedulers for agents make some wait for many minutes.
# A client waits this long after a failure, so that a router which refuses at once is not hammered.
RETRY_SECONDS = 1


@dataclass(frozen=True)
class Window:
    """The part of a run that is measured, on the monotonic clock."""

    start: float
    end: float

    @classmethod
    def after_warm_up(cls, seconds: float) -> "Window":
        now = time.monotonic()
        return cls(now + WARM_UP_SHARE * seconds, now + seconds)

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def __contains__(self, moment: float) -> bool:
        return self.start <= moment < self.end


@asynccontextmanager
async def running(clients: Iterable[Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Runs the clients until the block ends, and then cancels them."""
    tasks = [asyncio.create_task(client) for client in clients]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result


def add_common_arguments(parser: argparse.ArgumentParser, *, seconds: float, kv_tokens: int) -> None:
    add = parser.add_argument
    add("--routers", nargs="+", type=parse_router, metavar=ROUTER_SYNTAX, help=REPLICATED_ROUTER_HELP)
    add("--servers", type=above_zero(int), default=4, help="in each fleet (default: %(default)s)")
    add("--speed", type=above_zero(float), default=1, help="of each server (default: %(default)s)")
    add(
        "--kv-tokens",
        type=above_zero(int),
        default=kv_tokens,
        help="size of each server's cache (default: %(default)s)",
    )
    add("--offload-tokens", type=above_zero(int), default=0, help="size of its offload tier (default: none)")
    add(
        "--duration",
        "--seconds",
        type=above_zero(float),
        default=seconds,
        help="seconds of a run, with its warm-up (default: %(default)s)",
    )
    add("--seed", type=int, default=1)
    add("--output", type=Path, default=RESULTS, help="folder for the results")


def fleet_of(args: argparse.Namespace) -> list[ServerSpec]:
    return [ServerSpec(args.speed, args.kv_tokens, args.offload_tokens) for _ in range(args.servers)]


def describe_setup(args: argparse.Namespace) -> str:
    offload = f" and an offload tier of {args.offload_tokens:,}" if args.offload_tokens else ""
    return (
        f"Each router has {args.servers} simulated servers of speed {args.speed:g}, each with a cache of "
        f"{args.kv_tokens:,} tokens{offload}; seed {args.seed}. A run takes {args.duration:g} s, and its "
        f"first {WARM_UP_SHARE:.0%} count only for failures."
    )
