"""Measures what splitting prefill from decode gains and loses, on the same number of simulated servers.

A fixed number of clients each keep one stream open, so a slower fleet serves fewer tokens. Every token is
an event of its own, which costs too much CPU for fleets to run side by side, so they run one after another.
"""

import argparse
import asyncio
import gc
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chats import Chat, build_chat
from benchmarks.checked_chat import Ending
from benchmarks.closed_loop import REQUEST_TIMEOUT, RETRY_SECONDS, WARM_UP_SHARE, Window, running
from benchmarks.fleet import ServerSpec
from benchmarks.headroom import watch_headroom
from benchmarks.lanes import Lane
from benchmarks.pools import Setup, start_pool
from benchmarks.processes import RESULTS, Testbed, above_zero, progress, publish, run_benchmark
from benchmarks.randomness import TrafficRandom
from benchmarks.report import table
from benchmarks.routers import Config
from llmproxy.planning.replay.client import new_session
from llmproxy.planning.replay.report import percentile

_ZONES = 2
# These are medians, in tokens.
_LONG_PROMPT = 7000
_SHORT_PROMPT = 300
_REPLY = 300

# These are the keys that each setup gives its pool. Without extractors, a pool knows no topology.
SETUPS: Mapping[str, Config] = MappingProxyType(
    {
        "unsplit": {},
        "by-topology": {"split": {"connector": "nixl"}},
        "by-load": {"split": {"connector": "nixl"}, "extractors": []},
        "at-random": {"split": {"connector": "nixl", "scheduler": {}}, "extractors": []},
    }
)


@dataclass(frozen=True)
class Case:
    # This share of the prompts is long. No prompt shares a prefix with another.
    long_share: float
    setups: tuple[str, ...]


CASES: Mapping[str, Case] = MappingProxyType(
    {
        "long-prompts": Case(1 / 3, ("unsplit", "by-topology", "at-random")),
        "only-long-prompts": Case(1, ("unsplit", "by-topology")),
    }
)


@dataclass
class Streams:
    """The clients of one run, and what they saw within the window."""

    lane: Lane
    window: Window
    long_share: float
    seed: int
    tokens: int = 0
    failures: int = 0
    gaps: list[float] = field(default_factory=list)
    long_first_tokens: list[float] = field(default_factory=list)
    short_first_tokens: list[float] = field(default_factory=list)

    async def keep_one_open(self, session: aiohttp.ClientSession, client: int, delay: float) -> None:
        """A client sends the same requests in every setup."""
        rng = TrafficRandom(f"{self.seed}/{client}")
        await asyncio.sleep(delay)
        while True:
            is_long = rng.random() < self.long_share
            prompt = rng.message("user", _LONG_PROMPT if is_long else _SHORT_PROMPT)
            first_tokens = self.long_first_tokens if is_long else self.short_first_tokens
            await self._stream(session, build_chat([prompt], rng.size(_REPLY)), first_tokens)

    async def _stream(self, session: aiohttp.ClientSession, chat: Chat, first_tokens: list[float]) -> None:
        previous = time.monotonic()
        waits = first_tokens

        def on_tokens(count: int) -> None:
            nonlocal previous, waits
            now = time.monotonic()
            if now in self.window:
                self.tokens += count
                waits.append(now - previous)
            previous = now
            waits = self.gaps

        outcome = await self.lane.send(session, chat, on_tokens=on_tokens)
        if outcome.ending is not Ending.WHOLE:
            self.failures += 1
            await asyncio.sleep(RETRY_SECONDS)


@dataclass(frozen=True)
class Result:
    setup: str
    streams: Streams
    # The servers count these, over the whole run.
    transfers: float
    transfer_seconds: float
    headroom: str

    @property
    def p99_gap(self) -> float:
        return percentile(self.streams.gaps, 0.99)

    @property
    def throughput(self) -> float:
        return self.streams.tokens / self.streams.window.seconds


def build_setup(name: str, args: argparse.Namespace) -> Setup:
    """Servers go to the zones in turn, the prefill servers first. Each zone is one rack."""
    servers = []
    labels = []
    for index in range(args.servers):
        zone = f"zone-{index % _ZONES}"
        location = f"region/{zone}/rack/host-{index}"
        servers.append(ServerSpec(args.speed, tokens_per_event=1, kv_connector="nixl", location=location))
        topology = {
            "kubernetes.io/hostname": f"host-{index}",
            "topology.kubernetes.io/rack": f"{zone}-rack",
            "topology.kubernetes.io/zone": zone,
            "topology.kubernetes.io/region": "region",
        }
        role = {"llm-d.ai/role": "prefill" if index < args.prefill else "decode"}
        labels.append({**topology, **role} if "split" in SETUPS[name] else topology)
    return Setup(name, servers, SETUPS[name], tuple(labels))


async def _metric_total(session: aiohttp.ClientSession, urls: list[str], name: str) -> float:
    total = 0.0
    for url in urls:
        async with session.get(f"{url}/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        total += sum(sample.value for family in families for sample in family.samples if sample.name == name)
    return total


async def measure(name: str, case: Case, args: argparse.Namespace) -> Result:
    with Testbed() as testbed:
        lane = (await start_pool(testbed, build_setup(name, args))).lane
        # A collection takes long enough to count as a gap between tokens.
        gc.disable()
        testbed.callback(gc.enable)
        window = Window.after_warm_up(args.duration)
        streams = Streams(lane, window, case.long_share, args.seed)
        # The clients join over the first half of the warm-up, and not in one burst.
        spacing = WARM_UP_SHARE * args.duration / 2 / args.clients
        async with new_session(REQUEST_TIMEOUT) as session:
            async with running(streams.keep_one_open(session, n, n * spacing) for n in range(args.clients)):
                headroom = await watch_headroom(testbed, window.start, window.end)
            count = await _metric_total(session, lane.endpoints, "vllm:nixl_xfer_time_seconds_count")
            seconds = await _metric_total(session, lane.endpoints, "vllm:nixl_xfer_time_seconds_sum")
    lane.show_failures()
    return Result(name, streams, count, seconds, headroom.describe())


def result_table(results: list[Result]) -> str:
    """The figures in brackets are shares of the first row's."""
    head = [
        "Setup",
        "p50 gap (ms)",
        "p99 gap (ms)",
        "Output tokens/s",
        "Long prompts' TTFT, p50 / p99 (s)",
        "Short prompts' TTFT, p50 / p99 (s)",
        "Transfers",
        "Mean transfer (ms)",
        "Failures",
    ]
    first = results[0]
    rows = [
        [
            each.setup,
            f"{percentile(each.streams.gaps, 0.5) * 1000:.1f}",
            f"{each.p99_gap * 1000:.1f} ({each.p99_gap / first.p99_gap:.2f})",
            f"{each.throughput:.0f} ({each.throughput / (first.throughput or math.nan):.2f})",
            _p50_and_p99(each.streams.long_first_tokens),
            _p50_and_p99(each.streams.short_first_tokens),
            f"{each.transfers:.0f}",
            f"{each.transfer_seconds / each.transfers * 1000:.0f}" if each.transfers else "-",
            each.streams.failures,
        ]
        for each in results
    ]
    return table(head, rows)


def _p50_and_p99(seconds: list[float]) -> str:
    return f"{percentile(seconds, 0.5):.2f} / {percentile(seconds, 0.99):.2f}" if seconds else "-"


async def main(args: argparse.Namespace) -> int:
    report = (
        f"# Splitting prefill from decode\n\n{args.servers} simulated servers of speed {args.speed:g} are "
        f"in {_ZONES} zones, and in a split pool {args.prefill} of them only prefill. {args.clients} clients "
        f"each keep one stream open. Every prompt is cold. The medians are {_LONG_PROMPT:,} tokens for a "
        f"long prompt, {_SHORT_PROMPT} for a short one and {_REPLY} for a reply; seed {args.seed}. A run "
        f"takes {args.duration:g} s, and its first {WARM_UP_SHARE:.0%} count only for failures and "
        "transfers. A figure in brackets is a share of the first row's.\n"
    )
    for case_name in args.cases:
        case = CASES[case_name]
        results = []
        for name in args.setups or case.setups:
            progress(f"{case_name}, {name}: {args.duration:g} s")
            results.append(await measure(name, case, args))
        notes = "".join(f"- {each.setup}: {each.headroom}\n" for each in results)
        report += f"\n## {case_name}\n\n{case.long_share:.0%} of the prompts are long.\n\n"
        report += f"{result_table(results)}\n{notes}"
    publish(args.output / "split.md", report)
    return 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.split", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="default: all")
    add("--setups", nargs="+", choices=list(SETUPS), help="default: each case's own")
    add("--servers", type=above_zero(int), default=6, help="in each fleet (default: %(default)s)")
    add("--prefill", type=above_zero(int), default=2, help="of those only prefill (default: %(default)s)")
    add("--clients", type=above_zero(int), default=72, help="streams open at once (default: %(default)s)")
    add("--speed", type=above_zero(float), default=1, help="of each server; less saves CPU (default: 1)")
    add("--duration", type=above_zero(float), default=30, help="seconds of a run (default: %(default)s)")
    add("--seed", type=int, default=1)
    add("--output", type=Path, default=RESULTS, help="folder for split.md")
    args = parser.parse_args(words)
    if args.prefill >= args.servers:
        parser.error("--prefill must leave at least one server to decode")
    return args


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
