"""Tells whether this machine kept up with a run. If it did not, the figures measure the machine."""

import asyncio
import os
import time
from dataclasses import dataclass

from benchmarks.processes import Testbed
from llmproxy.planning.replay.report import percentile

_TICK_SECONDS = 0.1
_MAX_LATENESS = 0.05
_MAX_CPU_SHARE = 0.85


@dataclass(frozen=True)
class Headroom:
    p99_lateness: float
    # This is the run's share of all cores, or its busiest program's share of one, whichever is greater.
    cpu_share: float

    def describe(self) -> str:
        text = (
            f"The run took {self.cpu_share:.0%} of the CPU that it could use, and 99% of its timers "
            f"fired within {self.p99_lateness * 1000:.0f} ms."
        )
        if self.p99_lateness > _MAX_LATENESS or self.cpu_share > _MAX_CPU_SHARE:
            text += " **The machine did not keep up: run fewer routers or servers at once.**"
        return text


async def watch_headroom(testbed: Testbed, start: float, end: float) -> Headroom:
    """Watches between two moments on the monotonic clock. Raises if a program has ended by then."""
    await asyncio.sleep(start - time.monotonic())
    started = time.monotonic()
    before = _cpu_seconds(testbed)
    lateness = []
    while True:
        due = time.monotonic() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        lateness.append(max(0, time.monotonic() - due))
        if time.monotonic() >= end:
            break
    elapsed = time.monotonic() - started
    shares = [(new - old) / elapsed for old, new in zip(before, _cpu_seconds(testbed), strict=True)]
    return Headroom(percentile(lateness, 0.99), max(*shares, sum(shares) / len(os.sched_getaffinity(0))))


def _cpu_seconds(testbed: Testbed) -> list[float]:
    return [time.process_time(), *(program.cpu_seconds() for program in testbed.programs)]
