"""The signals that stop a gateway."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from llmproxy.waiting import first_of


class StopSignals:
    def __init__(self) -> None:
        # The first signal starts the drain and the second cuts it short, so further ones need no room.
        self._received = asyncio.Queue[int](maxsize=2)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    async def drain_when_told(self, drain: Callable[[bool], Coroutine[Any, Any, None]]) -> None:
        """Returns when `drain` does, or at a second signal. `drain` is told whether to give grace."""
        # Ctrl-C comes from a person, not from behind a load balancer, so it needs none.
        grace = await self._received.get() == signal.SIGTERM
        await first_of(drain(grace), self._received.get())

    def _receive(self, number: int) -> None:
        with suppress(asyncio.QueueFull):
            self._received.put_nowait(number)
