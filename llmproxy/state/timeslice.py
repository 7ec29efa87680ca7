"""Cooperative time slicing, so that a long background job does not hold up requests."""

import asyncio
from time import monotonic

_SLICE = 0.002


class TimeSlice:
    def __init__(self) -> None:
        self._ends_at = monotonic() + _SLICE

    async def yield_if_used_up(self) -> None:
        if monotonic() > self._ends_at:
            await asyncio.sleep(0)
            self._ends_at = monotonic() + _SLICE
