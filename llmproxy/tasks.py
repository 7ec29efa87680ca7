"""Background tasks that have an owner: they are stopped with it, and their faults are never silent."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

log = logging.getLogger(__name__)

_RESTART_DELAY = 1.0
_LOG_INTERVAL = 60.0


class Tasks:
    """Unlike `asyncio.TaskGroup`, it logs a task's failure and lets the other tasks run on."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def keep_running(self, work: Callable[[], Awaitable[None]]) -> "asyncio.Task[None]":
        """Starts `work` again whenever it raises."""
        return self.start(_restart_on_error(work))

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


async def _restart_on_error(work: Callable[[], Awaitable[None]]) -> None:
    """A fault that lasts is logged once a minute, and not at each restart."""
    logged_at: dict[type[Exception], float] = {}
    while True:
        try:
            return await work()
        except Exception as error:
            if monotonic() - logged_at.get(type(error), -math.inf) >= _LOG_INTERVAL:
                logged_at[type(error)] = monotonic()
                log.exception("A background task failed and will be restarted")
            await asyncio.sleep(_RESTART_DELAY)
