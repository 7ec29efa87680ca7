"""Records a gateway's traffic while its config asks for that.

A request that ends is only put on a list. Lines are made from the list several times a second, in short turns
of the loop, and written in a thread. So a slow or broken disk loses lines, and never holds up a request.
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
from llmproxy.planning.lines import Lines
from llmproxy.planning.trace_file import CannotRecord, TraceFile
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_WRITE_INTERVAL = 0.25
_CLOSE_TIMEOUT = 5.0
_LINES_PER_TURN = 64
_MAX_WAITING = 20_000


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
            self._services.on_close = writer.ended.append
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
        self.ended: deque[Ticket] = deque(maxlen=_MAX_WAITING)
        self.stopped = asyncio.Event()
        self.problem = ""  # Why nothing is being recorded, as a sentence.
        self._turn = turn
        self._open: tuple[TraceFile, Lines] | None = None
        self._since = monotonic()  # The next run has the requests that arrive from this moment on.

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
            self._fail(str(error))

    async def _write(self) -> None:
        if self._open and not await asyncio.to_thread(self._open[0].is_in_place):
            await self._close_file()
            self._since = min((ticket.record.started for ticket in self.ended), default=monotonic())
        if not self._open:
            file = await asyncio.to_thread(TraceFile, self.path, self.max_size)
            self._open = file, Lines(self._since, file.end_ms, file.next_id)
            self._succeed()
        if self.ended:
            file, lines = self._open
            await asyncio.to_thread(file.append, await self._take(lines), self.max_size)
            if self.problem:
                self._succeed()

    async def _take(self, lines: Lines) -> bytes:
        ended = list(self.ended)
        self.ended.clear()
        if len(ended) == _MAX_WAITING:
            log.warning("The recording lacks some requests, because its disk was too slow")
        pieces = []
        while ended:
            pieces.append(lines.of(ended[:_LINES_PER_TURN]))
            del ended[:_LINES_PER_TURN]
            await asyncio.sleep(0)
        return b"".join(pieces)

    async def _close_file(self) -> None:
        if self._open:
            file, self._open = self._open[0], None
            await asyncio.to_thread(file.close)

    def _succeed(self) -> None:
        self.problem = ""
        log.info("Recording to %s", self.path)

    def _fail(self, cause: str) -> None:
        self.ended.clear()
        self._since = monotonic()
        if (problem := f"Nothing is being recorded to {self.path}: {cause}.") != self.problem:
            self.problem = problem
            log.error("%s", problem)
