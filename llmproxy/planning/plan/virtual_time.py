"""An event loop on which time passes only when nothing is left to run, so that an hour takes seconds."""

import asyncio
import random
import selectors
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# The dispatcher takes a moment of 0 for "never", and that must be long ago.
_START = 1000.0


class _Skipper(selectors.SelectSelector):
    """Skips the time for which the loop would have slept."""

    now = _START

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipper = _Skipper()
        super().__init__(self._skipper)

    def time(self) -> float:
        return self._skipper.now


def run_in_virtual_time(work: Coroutine[Any, Any, T], seed: int = 1) -> T:
    """The work can do no I/O, and must take the time from its loop. `seed` decides all its chance."""
    state = random.getstate()
    random.seed(seed)  # A scheduler breaks ties with the process's generator.
    try:
        with asyncio.Runner(loop_factory=_Loop) as runner:
            return runner.run(work)
    finally:
        random.setstate(state)
