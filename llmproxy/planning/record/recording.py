"""Records a gateway's traffic while its config asks for that.

A request that ends is only put on a list. Lines are made from the list a few at a time, and a thread writes
them several times a second. So a slow or broken disk loses lines, and never holds up a request.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import Config
from llmproxy.dispatch.services import Services
from llmproxy.fleet.pool import Pool
from llmproxy.planning.record.lines import Lines
from llmproxy.planning.record.trace_file import CannotRecord, TraceFile
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_WRITE_INTERVAL = 0.25
_CLOSE_TIMEOUT = 5.0
# One line at a time would cost more, as its code is cold. So would many, as the garbage collector would have
# to look through the requests that wait.
_BATCH = 32
_MAX_BATCHES = 512  # So many may wait for the disk.


class Recording:
    """Starts and stops a writer as the config changes."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._writer: _Writer | None = None
        self._turn = asyncio.Lock()  # A writer lets go of its file before the next opens one.
        self._tasks = Tasks()

    def problem(self) -> str:
        return self._writer.problem if self._writer else ""

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        path = config.record.path
        if self._writer and self._writer.path != path:
            self._stop()
        if self._writer:
            self._writer.max_size = config.record.max_size
        elif path:
            writer = self._writer = _Writer(path, config.record.max_size, self._turn)
            self._services.on_close = writer.add
            self._tasks.keep_running(writer.run)

    async def start(self) -> None:
        """`configure` has started the writer, since a reload must be able to."""

    async def close(self) -> None:
        self._stop()
        await asyncio.sleep(0)  # A writer that has not run yet must queue for its turn first.
        async with move_on_after(_CLOSE_TIMEOUT), self._turn:
            pass
        await self._tasks.close()

    def _stop(self) -> None:
        if self._writer:
            self._writer.stopped.set()
        self._writer = self._services.on_close = None


class _Writer:
    """Writes to one path until it is stopped. After a failure it keeps trying."""

    def __init__(self, path: Path, max_size: int, turn: asyncio.Lock) -> None:
        self.path = path
        self.max_size = max_size
        self.stopped = asyncio.Event()
        self.problem = ""  # Why nothing is being recorded, as a sentence.
        self._turn = turn
        self._ended: deque[Ticket] = deque(maxlen=_BATCH * _MAX_BATCHES)
        self._batches: deque[bytes] = deque(maxlen=_MAX_BATCHES)
        self._open: tuple[TraceFile, Lines] | None = None
        self._since = monotonic()  # The next run has the requests that arrive from this moment on.

    def add(self, ticket: Ticket) -> None:
        self._ended.append(ticket)
        if len(self._ended) == _BATCH:
            asyncio.get_running_loop().call_soon(self._make_lines)

    async def run(self) -> None:
        async with self._turn:
            try:
                while not self.stopped.is_set():
                    await self._try_to_write()
                    async with move_on_after(_WRITE_INTERVAL):
                        await self.stopped.wait()
                await self._try_to_write()
            finally:
                await self._close_file()
        log.info("Stopped recording to %s", self.path)

    async def _try_to_write(self) -> None:
        try:
            await self._write()
        except OSError as error:
            self._fail(f"it cannot be written ({error.strerror}); mend that, or name another file")
        except CannotRecord as error:
            # A full file may stay so for days. What follows is a new run, so that readers skip the gap.
            await self._close_file()
            self._fail(str(error))

    async def _write(self) -> None:
        if self._open and not await asyncio.to_thread(self._open[0].is_in_place):
            try:
                await self._append(self._open[0])  # These lines have the ids of the file that was moved.
            finally:
                self._since = monotonic()
                await self._close_file()
        if not self._open:
            file = await asyncio.to_thread(TraceFile, self.path, self.max_size)
            self._open = file, Lines(self._since, file.end_ms, file.next_id)
            self._succeed()
        await self._append(self._open[0])

    async def _append(self, file: TraceFile) -> None:
        while self._ended:  # There is more than a batch only if the file was slow to open.
            self._make_lines()
            if len(self._ended) >= _BATCH:
                await asyncio.sleep(0)
        if len(self._batches) == _MAX_BATCHES:
            log.warning("The recording lacks some requests, because its disk was too slow")
        lines = b"".join(self._batches)
        self._batches.clear()
        if lines:
            await asyncio.to_thread(file.append, lines, self.max_size)
            if self.problem:
                self._succeed()

    def _make_lines(self) -> None:
        if self._open and (count := min(len(self._ended), _BATCH)):
            self._batches.append(self._open[1].of([self._ended.popleft() for _ in range(count)]))

    async def _close_file(self) -> None:
        if self._open:
            file, self._open = self._open[0], None
            self._batches.clear()
            await asyncio.to_thread(file.close)

    def _succeed(self) -> None:
        self.problem = ""
        log.info("Recording to %s", self.path)

    def _fail(self, cause: str) -> None:
        if not self._open:
            self._ended.clear()
            self._since = monotonic()
        if (problem := f"Nothing is being recorded to {self.path}: {cause}.") != self.problem:
            self.problem = problem
            log.error("%s", problem)
