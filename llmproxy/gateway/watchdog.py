"""One clock for every request's time limits. A timer each would cost a twentieth of a short request."""

import asyncio
from time import monotonic
from typing import Protocol

TICK = 0.1


class Timed(Protocol):
    check_at: float

    def check_time(self, now: float) -> None:
        """Called once `check_at` has come. It sets a later one, or ends what it times."""


class Watchdog:
    def __init__(self) -> None:
        self.watched: set[Timed] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self._check(monotonic())

    def _check(self, now: float) -> None:
        for timed in [timed for timed in self.watched if timed.check_at <= now]:
            if timed in self.watched:
                timed.check_time(now)
