"""Lets any number of callers share the next run of a loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Rounds:
    def __init__(self) -> None:
        self._wanted = asyncio.Event()
        self._next_done = asyncio.Event()

    def ask(self) -> asyncio.Event:
        """Gives the event that ends the next round. A round that is under way may have old news."""
        self._wanted.set()
        return self._next_done

    @asynccontextmanager
    async def next(self) -> AsyncIterator[None]:
        """Waits until a round is asked for. The block is that round."""
        await self._wanted.wait()
        self._wanted.clear()
        done, self._next_done = self._next_done, asyncio.Event()
        try:
            yield
        finally:
            done.set()
