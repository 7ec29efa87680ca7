"""One clock for every request's time limits, so that no event has to reset a timer."""

import asyncio
from time import monotonic
from typing import Protocol

TICK = 0.1
# A tick that comes this late shows that the process was paused, or that something held its loop.
_LATE = 0.25


class Timed(Protocol):
    check_at: float

    def check_time(self, now: float) -> None:
        """Called once `check_at` has come. It sets a later one, or ends what it times."""

    def postpone(self, seconds: float, now: float) -> None:
        """The proxy itself lost this much time, which must not count against anybody else."""


class Watchdog:
    def __init__(self) -> None:
        self.watched: set[Timed] = set()

    async def run(self) -> None:
        while True:
            due = monotonic() + TICK
            await asyncio.sleep(TICK)
            self._check(due, monotonic())

    def _check(self, due: float, now: float) -> None:
        if now - due > _LATE:
            for timed in self.watched:
                timed.postpone(now - due, now)
        for timed in [timed for timed in self.watched if timed.check_at <= now]:
            if timed in self.watched:
                timed.check_time(now)
