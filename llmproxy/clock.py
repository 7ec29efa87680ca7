"""The clock that decisions are made by, and one that stands still while this process does not run.

SIGSTOP, a frozen VM or a blocked event loop lets time pass in which nobody watched the endpoints. No endpoint
and no stream is blamed for that time.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

# It gives the time in seconds: the monotonic time in a gateway, and the virtual time in a plan. What decides
# about a request reads no other, and takes it from the pool unless it was given one.
Clock = Callable[[], float]

_LAG_INTERVAL = 0.25
_TICK = 0.1
# A tick may be this late before the process counts as paused. So up to 0.2 s of a pause go unnoticed.
_TOLERANCE = 0.1


class RunningClock:
    def __init__(self) -> None:
        self._earlier_pauses = 0.0  # their total length, up to the last tick
        self._tick_deadline = math.inf

    def now(self) -> float:
        """Gives the monotonic time less all pauses. Only differences between its values mean anything."""
        return min(monotonic(), self._tick_deadline) - self._earlier_pauses

    def paused_for(self) -> float:
        """Gives the total length of all pauses.

        After a pause, other callbacks may run before the next tick does. So an overdue tick counts at once.
        """
        return self._earlier_pauses + max(monotonic() - self._tick_deadline, 0)

    async def tick_forever(self) -> None:
        try:
            while True:
                self._earlier_pauses = self.paused_for()
                self._tick_deadline = monotonic() + _TICK + _TOLERANCE
                await asyncio.sleep(_TICK)
        finally:
            self._tick_deadline = math.inf  # otherwise the rest of a shutdown would look like a pause


async def measure_lag() -> float:
    """Waits a moment, and gives how late the timer fired. That shows a blocked or overloaded event loop."""
    due = monotonic() + _LAG_INTERVAL
    await asyncio.sleep(_LAG_INTERVAL)
    return max(monotonic() - due, 0)
