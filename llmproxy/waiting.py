"""Ways to wait: for a time, for the first of several things, longer after each failure, and for others."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from time import monotonic
from typing import Any, cast

_TIME_SLICE = 0.002


def move_on_after(seconds: float) -> "AbstractAsyncContextManager[None, bool]":
    """Cancels the block if it takes longer than this, and goes on after it without an error."""
    # This type tells mypy that the block may be left early.
    return cast("AbstractAsyncContextManager[None, bool]", _moving_on_after(seconds))


@asynccontextmanager
async def _moving_on_after(seconds: float) -> AsyncIterator[None]:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            yield


class Backoff:
    """A delay between attempts that doubles with each failure, from `first` up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self.until = 0.0  # No attempt is due before this moment.
        self._first = first
        self._longest = longest
        self._delay = 0.0

    def record_failure(self) -> None:
        self._delay = min(max(self._delay * 2, self._first), self._longest)
        self.until = monotonic() + self._delay

    async def sleep(self) -> None:
        """Records a failure, and returns when the next attempt is due."""
        self.record_failure()
        await asyncio.sleep(self._delay)

    def reset(self) -> None:
        self.until = 0.0
        self._delay = 0.0


class TimeSlice:
    """Cooperative time slicing, so that a long background job does not hold up requests."""

    def __init__(self) -> None:
        self._ends_at = monotonic() + _TIME_SLICE

    async def yield_if_used_up(self) -> None:
        if monotonic() > self._ends_at:
            await asyncio.sleep(0)
            self._ends_at = monotonic() + _TIME_SLICE


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Returns or raises as the first to end does, and cancels the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()
