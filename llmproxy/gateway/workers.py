"""Parses large bodies in other processes. A thread would not do: JSON parsers hold the GIL."""

import asyncio
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from llmproxy.gateway.turns import Turns, run_to_end
from llmproxy.protocol.errors import Refused

P = ParamSpec("P")
T = TypeVar("T")

# Parsing costs by the byte, but far more by the value: `[{},{},...]` takes a microsecond a byte.
# Within these limits a body holds the loop for some tens of milliseconds at most.
_ALWAYS_INLINE = 32 * 1024
INLINE_BODY = 2 * 2**20
_MOST_INLINE_VALUES = 16_000
_SAMPLE_STEP = 127  # It is a prime, so that it does not fall in step with a repeated value.
_WORKERS = 2


def is_costly(body: bytes) -> bool:
    if len(body) <= _ALWAYS_INLINE:
        return False
    if len(body) > INLINE_BODY:
        return True
    # The sample starts at random, so that a body cannot be shaped to hide its values from it.
    sample = body[random.randrange(_SAMPLE_STEP) :: _SAMPLE_STEP]
    # Commas part the values of JSON, and line feeds those of a form. Nested values need neither.
    values = max(sample.count(b",") + sample.count(b"\n"), sample.count(b"[") + sample.count(b"{"))
    return values * _SAMPLE_STEP > _MOST_INLINE_VALUES


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    # A signal to the whole process group starts the proxy's drain, during which we are still needed.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


class Workers:
    """They start with the first large body, so a proxy that never sees one has none."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        # Bodies wait here and not in the executor, which would keep them after their clients had left.
        self._turns = Turns(_WORKERS)

    async def run(
        self,
        key_name: str,
        work: Callable[Concatenate[bytes, P], T],
        body: bytes,
        *args: P.args,
        **kw: P.kwargs,
    ) -> T:
        if not is_costly(body):
            return work(body, *args, **kw)
        async with self._turns.take(key_name):
            return await self._run_in_worker(partial(work, body, *args, **kw))

    async def _run_in_worker(self, job: Callable[[], T]) -> T:
        for _ in range(2):  # The first try may only find that a worker has died since the last body.
            try:
                if self._executor is None:
                    spawn = multiprocessing.get_context("spawn")
                    self._executor = ProcessPoolExecutor(_WORKERS, spawn, _end_with_parent)
                executor = self._executor
                return await run_to_end(asyncio.wrap_future(executor.submit(job)))
            except BrokenExecutor:
                if self._executor is executor:
                    self.close()
            except OSError:
                break
        raise Refused(503, "parser_failed", "The proxy could not parse so large a body now.", retry_after=1)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
            self._executor = None
