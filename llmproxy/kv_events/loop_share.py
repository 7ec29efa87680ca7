"""Limits how much of one turn of the event loop a pool's feeds take, since all may be behind at once."""

import asyncio
from time import monotonic

_SHARE = 0.005


class LoopShare:
    def __init__(self) -> None:
        self._began_at: float | None = None

    async def wait(self) -> None:
        """Returns at once, unless the feeds have used up this turn."""
        while self._began_at is not None and monotonic() - self._began_at > _SHARE:
            await asyncio.sleep(0)
        if self._began_at is None:
            self._began_at = monotonic()
            asyncio.get_running_loop().call_soon(self._renew)

    def _renew(self) -> None:
        self._began_at = None
