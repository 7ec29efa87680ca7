"""One clock for every request's time limits, so that no event has to reset a timer."""

import asyncio
from time import monotonic
from typing import Protocol

from llmproxy.clock import RunningClock

TICK = 0.1


class Timed(Protocol):
    check_at: float

    def check_time(self, now: float) -> None:
        """Called once `check_at` has come. It sets a later one, or ends what it times."""

    def postpone(self, seconds: float, now: float) -> None:
        """The proxy itself lost this much time, which must not count against anybody else."""


class Watchdog:
    def __init__(self, clock: RunningClock) -> None:
        self.watched: set[Timed] = set()
        self._clock = clock
        self._paused_for = 0.0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self._check(monotonic())

    def _check(self, now: float) -> None:
        if (lost := self._clock.paused_for() - self._paused_for) > 0:
            self._paused_for += lost
            for timed in self.watched:
                timed.postpone(lost, now)
        for timed in [timed for timed in self.watched if timed.check_at <= now]:
            if timed in self.watched:
                timed.check_time(now)
