"""Shares a few places for work outside the event loop among the clients' keys."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

T = TypeVar("T")


class FairSemaphore:
    """The keys take turns, so a long backlog of one delays another by a single job."""

    def __init__(self, places: int) -> None:
        self._free = places
        # Each key's waiters are in order of arrival, and the keys are in the order of their next turns.
        self._waiting: dict[str, dict[asyncio.Future[None], None]] = {}

    @asynccontextmanager
    async def take(self, key_name: str) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            await self._wait(key_name)
        try:
            yield
        finally:
            self._pass_on()

    async def _wait(self, key_name: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        waiters = self._waiting.setdefault(key_name, {})
        waiters[turn] = None
        try:
            await asyncio.wait((turn,))
        except asyncio.CancelledError:
            if turn.done():
                self._pass_on()
            else:
                del waiters[turn]
                if not waiters:
                    del self._waiting[key_name]
            raise

    def _pass_on(self) -> None:
        if not self._waiting:
            self._free += 1
            return
        key_name = next(iter(self._waiting))
        waiters = self._waiting.pop(key_name)
        turn = next(iter(waiters))
        del waiters[turn]
        if waiters:
            self._waiting[key_name] = waiters
        turn.set_result(None)


async def run_to_end(job: "asyncio.Future[T]") -> T:
    """Awaits a job in a thread or a process, which cannot be stopped once it has begun.

    A cancellation takes effect when the job has ended, so that its place and its body stay counted.
    """
    try:
        return await asyncio.shield(job)
    except asyncio.CancelledError:
        await asyncio.gather(job, return_exceptions=True)
        raise
    finally:
        del job  # Its error refers to this frame, and the cycle would keep the caller's body in memory.
