"""Holds many streams open through a router while its servers are killed, frozen or stopped and clients drop.

Each reply is compared with the one that an undisturbed server gives: its text, id, role, finish and usage.
Exits with 1 if a request failed before its first body byte or never finished, a reply that looked whole
differed, a gauge did not return to 0, or memory or descriptors grew by more than a tenth between the run's
second and last quarters. A run of a minute or less may still be filling its caches by then.
"""

import argparse
import asyncio
import itertools
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from types import MappingProxyType

import aiohttp

from benchmarks.chats import Chat, Message, build_chat
from benchmarks.checked_chat import Ending, Outcome, send_chat
from benchmarks.processes import (
    HOST,
    RESULTS,
    Program,
    Testbed,
    above_zero,
    progress,
    publish,
    run_benchmark,
    url_of,
)
from benchmarks.randomness import TrafficRandom
from benchmarks.report import table
from benchmarks.routers import ROUTER_HELP, Replica, parse_single_router, start_router
from benchmarks.verdict import MIN_WHOLE_SHARE, Observations, early_and_late, problems, read_gauges
from llmproxy.planning.replay.client import new_session

# Each stream gets about ten tokens a second, so that 500 streams need little CPU.
_SIM_FLAGS = ("--speed", 0.13, "--tokens-per-event", 5, "--kv-tokens", 60_000, "--add-bos")
_DROPPED_SHARE = 0.1
_UNSTREAMED_SHARE = 0.1
_NO_LIMIT_SHARE = 0.1
_NO_USAGE_SHARE = 0.2
# A stream of two choices cannot be resumed, so it must be cut visibly.
_TWO_CHOICES_SHARE = 0.05
_REQUEST_TIMEOUT = 120
_SAMPLES = 120
_GAUGE_SECONDS = 10


class _Server:
    def __init__(self, testbed: Testbed, on_sigterm: str) -> None:
        self._testbed = testbed
        self._on_sigterm = on_sigterm
        self.port = testbed.port()
        self.program = self._start()

    def _start(self) -> Program:
        flags = ("--host", HOST, "--port", self.port, "--on-sigterm", self._on_sigterm, *_SIM_FLAGS)
        return self._testbed.start("llmproxy sim", sys.executable, "-m", "llmproxy.sim", *flags)

    async def kill_for(self, seconds: float) -> None:
        self.program.kill()
        await self._restart_after(seconds)

    async def terminate_for(self, seconds: float) -> None:
        self.program.process.terminate()
        await self._restart_after(seconds)

    async def freeze_for(self, seconds: float) -> None:
        self.program.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self.program.process.send_signal(signal.SIGCONT)

    async def _restart_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self.program.kill()
        self.program = self._start()
        await self.program.until_listening(self.port)


_FAULTS = MappingProxyType(
    {"killed": _Server.kill_for, "frozen": _Server.freeze_for, "terminated": _Server.terminate_for}
)


def _random_chat(rng: TrafficRandom, system: Message) -> Chat:
    return build_chat(
        [system, rng.message("user", 32)],
        None if rng.random() < _NO_LIMIT_SHARE else rng.randint(10, 100),
        stream=rng.random() > _UNSTREAMED_SHARE,
        include_usage=rng.random() > _NO_USAGE_SHARE,
        choices=2 if rng.random() < _TWO_CHOICES_SHARE else 1,
    )


class _Run:
    def __init__(self, args: argparse.Namespace, router: Replica, servers: list[_Server]) -> None:
        self.seen = Observations()
        self._args = args
        self._router = router
        self._servers = servers
        self._rng = TrafficRandom(args.seed)
        self._ends = time.monotonic() + args.duration

    async def play(self) -> None:
        async with new_session(_REQUEST_TIMEOUT) as session:
            clients = (self._keep_asking(session, number) for number in range(self._args.streams))
            tasks = [asyncio.create_task(job) for job in (self._break_servers(), self._sample(), *clients)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _keep_asking(self, session: aiohttp.ClientSession, number: int) -> None:
        rng = self._rng
        headers = {"Session-ID": f"client-{number}"} if number % 2 else None
        system = ("system", rng.text(32))
        await asyncio.sleep(rng.uniform(0, min(5, self._args.duration / 8)))
        while time.monotonic() < self._ends:
            chat = _random_chat(rng, system)
            # The square makes many drops come before the first token.
            drop_after = 5 * rng.random() ** 2 if rng.random() < _DROPPED_SHARE else None
            try:
                outcome = await asyncio.wait_for(
                    send_chat(session, self._router.url, chat, headers), drop_after
                )
            except TimeoutError:
                outcome = Outcome(Ending.DROPPED)
            self.seen.record(chat, outcome)
            if outcome.ending is Ending.FAILED:
                await asyncio.sleep(1)

    async def _break_servers(self) -> None:
        """One server is down for the second half of each interval."""
        victims = random.Random(self._args.seed)
        interval = self._args.interval
        due = time.monotonic() + interval / 2
        for kind in itertools.cycle(self._args.faults):
            if due >= self._ends:
                return
            await asyncio.sleep(max(0, due - time.monotonic()))
            self.seen.faults[kind] += 1
            await _FAULTS[kind](victims.choice(self._servers), interval / 2)
            due += interval
            counts = ", ".join(
                f"{count} {ending.name.lower()}" for ending, count in self.seen.endings.items()
            )
            progress(
                f"{max(0, self._ends - time.monotonic()):4.0f} s left; a {kind} server is back; {counts}"
            )

    async def _sample(self) -> None:
        for remaining in range(_SAMPLES, 0, -1):
            family = self._router.program.family()
            self.seen.memory_mb.append(sum(member.memory_info().rss for member in family) / 1e6)
            self.seen.descriptors.append(sum(member.num_fds() for member in family))
            await asyncio.sleep(max(0, self._ends - time.monotonic()) / remaining)


async def _settled_gauges(url: str) -> dict[str, float]:
    deadline = time.monotonic() + _GAUGE_SECONDS
    while True:
        async with aiohttp.request("GET", f"{url}/metrics") as reply:
            gauges = read_gauges(await reply.text()) if reply.ok else {}
        if not any(gauges.values()) or time.monotonic() > deadline:
            return gauges
        await asyncio.sleep(0.2)


def _bullets(counts: Counter[str]) -> str:
    return "".join(f"- {count} {what}\n" for what, count in counts.most_common(10))


def _report(args: argparse.Namespace, seen: Observations, found: list[str]) -> str:
    rows: list[tuple[str, object]] = [(f"Replies {ending.value}", seen.endings[ending]) for ending in Ending]
    whole = f"{seen.resumable[Ending.WHOLE]} of {seen.resumable.total()} ({seen.whole_share:.2%})"
    rows.append(("Streams that can be resumed and arrived whole and equal", whole))
    rows += [(f"Servers {kind}", count) for kind, count in seen.faults.items()]
    for name, samples in (("Memory (MB)", seen.memory_mb), ("Descriptors", seen.descriptors)):
        rows.append((f"{name}, second and last quarter", "{:.0f}, {:.0f}".format(*early_and_late(samples))))
    rows += [(f"`{name}` at the end", f"{value:g}") for name, value in (seen.gauges or {}).items()]
    return (
        f"# Chaos\n\n{args.router.label}: {args.streams} streams for {args.duration:g} s on {args.servers} "
        f"simulated servers, with a fault every {args.interval:g} s; seed {args.seed}.\n\n"
        f"{table(['What', 'Seen'], rows)}\n{_bullets(seen.details)}\n"
        + (f"**Failed**: {'; '.join(found)}.\n" if found else "**Passed.**\n")
    )


async def main(args: argparse.Namespace) -> int:
    with Testbed() as testbed:
        servers = [_Server(testbed, "kill" if number % 2 else "abort") for number in range(args.servers)]
        for server in servers:
            await server.program.until_listening(server.port)
        [router] = await start_router(testbed, args.router, [url_of(server.port) for server in servers])
        run = _Run(args, router, servers)
        await run.play()
        router.program.check_running()
        if not args.router.is_peer:
            run.seen.gauges = await _settled_gauges(router.url)
        found = problems(run.seen, require_resume=args.require_resume)
        publish(args.output / "chaos.md", _report(args, run.seen, found))
        (args.output / "chaos.log").write_bytes(router.program.log.read_bytes())
    return 1 if found else 0


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--duration", type=above_zero(float), default=600, help="seconds (default: %(default)s)")
    add("--streams", type=above_zero(int), default=500, help="concurrent requests (default: %(default)s)")
    add("--servers", type=above_zero(int), default=4, help="default: %(default)s")
    add(
        "--interval", type=above_zero(float), default=10, help="seconds between faults (default: %(default)s)"
    )
    add(
        "--router", type=parse_single_router, default="balanced", help=f"{ROUTER_HELP} (default: %(default)s)"
    )
    add(
        "--faults",
        nargs="+",
        choices=list(_FAULTS),
        default=list(_FAULTS),
        help="what happens to servers, in turn: SIGKILL, SIGSTOP or SIGTERM (default: all)",
    )
    add(
        "--require-resume",
        action="store_true",
        help=f"fail unless {100 * MIN_WHOLE_SHARE:g}%% of the streams that can be resumed arrive whole",
    )
    add("--seed", type=int, default=1)
    add("--output", type=Path, default=RESULTS, help="folder for chaos.md and the router's output, chaos.log")
    return parser.parse_args(words)


if __name__ == "__main__":
    raise SystemExit(run_benchmark(main(parse_arguments())))
