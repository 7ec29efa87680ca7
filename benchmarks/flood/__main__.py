"""Floods several routers side by side with a batch job, and times the light chat that shares their fleet.

The job and the chat have an API key each. With --shares there is no chat: every key of the given config
floods, and the report has each one's share of the tokens. The default routers are `balanced` and the peers.
"""

import argparse
import asyncio
from pathlib import Path
from types import MappingProxyType

from benchmarks.closed_loop import (
    REQUEST_TIMEOUT,
    Window,
    add_common_arguments,
    describe_setup,
    fleet_of,
    running,
)
from benchmarks.flood.report import chat_table, share_table
from benchmarks.flood.run import LONGEST_REQUEST, Flood
from benchmarks.headroom import Headroom, watch_headroom
from benchmarks.lanes import start_lanes
from benchmarks.processes import BenchmarkError, Testbed, above_zero, progress, publish, run_benchmark
from benchmarks.routers import Config, Router, installed_peers, keys_of, read_config
from llmproxy.planning.replay.client import new_session

_KEYS = MappingProxyType({"chat": "benchmark-chat", "batch": "benchmark-batch"})
_OPEN_PER_SERVER = 200
# With more, the lighter key's requests would reach `hold.max_wait`, and be forwarded whatever their weight.
_OPEN_PER_SERVER_FOR_SHARES = 100


async def _measure(
    args: argparse.Namespace, config: Config, flooding_keys: list[str], chat_key: str | None
) -> tuple[list[Flood], Window, Headroom]:
    routers = args.routers or [Router("balanced"), *installed_peers()]
    with Testbed() as testbed:
        lanes = await start_lanes(testbed, routers, fleet_of(args), args.seed, config)
        progress(f"Flooding for {args.duration:g} s")
        window = Window.after_warm_up(args.duration)
        floods = [Flood(lane, window, args.seed) for lane in lanes]
        async with new_session(REQUEST_TIMEOUT) as session:
            slots = enumerate(flooding_keys * args.open)
            jobs = (flood.keep_one_open(session, key, slot) for slot, key in slots for flood in floods)
            # The jobs go on until the last chat is answered, so that its wait is not cut short.
            async with running(jobs):
                chats = [flood.play_chat(session, chat_key, args.chat_rate) for flood in floods if chat_key]
                watch = asyncio.ensure_future(watch_headroom(testbed, window.start, window.end))
                await asyncio.gather(watch, *chats)
    for lane in lanes:
        lane.show_failures()
    return floods, window, watch.result()


async def _chat_beside_batch(args: argparse.Namespace) -> str:
    config = {"auth": {"keys": [{"name": name, "key": key} for name, key in _KEYS.items()]}}
    floods, window, headroom = await _measure(args, config, [_KEYS["batch"]], _KEYS["chat"])
    return (
        f"A batch job keeps {args.open} requests open, and chat sends {args.chat_rate:g} a second. "
        f"{headroom.describe()}\n\n{chat_table(floods, window.seconds)}"
    )


async def _shares(args: argparse.Namespace) -> str:
    config = read_config(args.shares)
    keys = keys_of(config)
    if len(keys) < 2:
        raise BenchmarkError(f"{args.shares} needs at least two `auth.keys`, each with a `name` and a `key`")
    floods, window, headroom = await _measure(args, config, list(keys.values()), None)
    return (
        f"Each key of {args.shares.name} keeps {args.open} requests open. "
        f"{headroom.describe()}\n\n{share_table(floods, window.seconds, keys)}"
    )


async def main(args: argparse.Namespace) -> int:
    if args.kv_tokens < LONGEST_REQUEST:
        raise BenchmarkError(f"--kv-tokens must be at least {LONGEST_REQUEST}, to hold the longest request")
    results = await (_shares(args) if args.shares else _chat_beside_batch(args))
    name = "flood-shares.md" if args.shares else "flood.md"
    publish(args.output / name, f"# Flood\n\n{describe_setup(args)}\n\n{results}")
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flood", description=__doc__)
    add = parser.add_argument
    add(
        "--open",
        type=above_zero(int),
        help=f"requests that a flooding key keeps open (default: {_OPEN_PER_SERVER} for each server, "
        f"or {_OPEN_PER_SERVER_FOR_SHARES} with --shares)",
    )
    add("--chat-rate", type=above_zero(float), default=2, help="requests a second (default: %(default)s)")
    add("--shares", type=Path, metavar="CONFIG", help="an llmproxy config, such as benchmarks/two-keys.yaml")
    add_common_arguments(parser, seconds=120, kv_tokens=400_000)
    args = parser.parse_args(words)
    args.open = args.open or (_OPEN_PER_SERVER_FOR_SHARES if args.shares else _OPEN_PER_SERVER) * args.servers
    return args


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
