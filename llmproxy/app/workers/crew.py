"""Keeps a worker running in each slot, until it is told to stop."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

from llmproxy.app.workers.child import Child
from llmproxy.app.workers.launch import Report

log = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.1
# A worker whose event loop has been stuck for this long gets no new connections.
_UNRESPONSIVE = 2.0
# After this long it is killed, since a liveness probe would be answered by the others.
_HUNG = 30.0
_START_TIMEOUT = 120.0
# A worker that ends before it has served for this long is replaced with a delay, which doubles each time.
_SETTLED = 10.0
_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0


class Crew:
    def __init__(
        self, size: int, spawn: Callable[[int, int], Child], on_exit: Callable[[Child], None]
    ) -> None:
        """`spawn` is given a slot, from 1 on, and a serial number."""
        self.children: list[Child] = []  # The oldest comes first.
        self.replaces = False
        self.replaced = 0
        self.has_been_ready = False  # Until then the workers that know the back ends wait for the others.
        self._size = size
        self._spawn = spawn
        self._on_exit = on_exit
        self._serials = count(1)
        self._delays: dict[int, float] = {}  # by slot

    def start(self) -> None:
        """Raises OSError."""
        for slot in range(1, self._size + 1):
            self.children.append(self._spawn(slot, next(self._serials)))

    def all_reported(self, report: Report) -> bool:
        return all(report in child.reports for child in self.children)

    def takers(self) -> list[Child]:
        """Gives those that are best placed for a new connection. Draining ones still answer probes."""
        able = [child for child in self.children if child.has_started and Report.CLOSED not in child.reports]
        for is_better in (
            lambda child: child.silent_for < _UNRESPONSIVE,
            lambda child: Report.DRAINING not in child.reports,
            lambda child: Report.POLLED in child.reports or not self.has_been_ready,
        ):
            able = list(filter(is_better, able)) or able
        return able

    def unresponsive(self) -> list[Child]:
        return [child for child in self.children if child.silent_for >= _UNRESPONSIVE]

    async def watch_forever(self, on_check: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            for pid, code in _reap():
                if child := next((child for child in self.children if child.pid == pid), None):
                    self._exited(child, code)
            for child in self.children:
                if child.silent_for > (_HUNG if child.has_started else _START_TIMEOUT):
                    log.error(
                        "Worker %d (pid %d) has hung for %.0f s", child.slot, child.pid, child.silent_for
                    )
                    child.kill()
            on_check()

    async def until_gone(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self.children:
                    await asyncio.sleep(_CHECK_INTERVAL / 4)

    def _exited(self, child: Child, code: int) -> None:
        self.children.remove(child)
        self._on_exit(child)
        child.record_exit(code)
        if self.replaces:
            if child.served_for > _SETTLED:
                self._delays.pop(child.slot, None)
            how = f"with status {code}" if code >= 0 else f"by signal {-code} ({signal.strsignal(-code)})"
            self._replace_later(child.slot, f"Worker {child.slot} (pid {child.pid}) has ended {how}")

    def _replace_later(self, slot: int, cause: str) -> None:
        delay = self._delays.get(slot, 0.0)
        self._delays[slot] = min(max(delay * 2, _FIRST_DELAY), _MAX_DELAY)
        log.warning("%s; starting another%s", cause, f" in {delay:g} s" if delay else "")
        asyncio.get_running_loop().call_later(delay, self._replace, slot)

    def _replace(self, slot: int) -> None:
        if not self.replaces:
            return
        try:
            self.children.append(self._spawn(slot, next(self._serials)))
        except OSError as error:
            self._replace_later(slot, f"Worker {slot} could not be started: {error}")
        else:
            self.replaced += 1


def _reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and the exit code of every child that has ended. As PID 1, that includes orphans."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])
