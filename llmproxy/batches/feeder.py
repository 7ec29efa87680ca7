"""Keeps a job's lines in the dispatcher's queue, and decides which replies are final."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from time import monotonic
from typing import Protocol

from llmproxy.batches.client import Client, Reply, error_reply
from llmproxy.batches.order import Place
from llmproxy.batches.records import Job, Records
from llmproxy.protocol.batch_lines import LineResult, custom_id_of, request_of, result_of
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.ids import new_id
from llmproxy.storage import StorageError
from llmproxy.waiting import move_on_after

# The queue decides when a line runs. It needs only enough of them to have one for each server that has room.
_MOST_WAITING = 64
_PAUSE = 1.0
_RECHECK = 0.25
# From this many failures on, lines run one at a time, so that one which crashes servers fails alone.
_SUSPECT = 2
_MOST_FAILURES = 5


class Host(Protocol):
    """What a feeder needs of its job's run."""

    def secret(self) -> str: ...
    def may_send(self, size: int) -> bool: ...
    def record(self, place: Place, result: LineResult) -> None: ...


class Feeder:
    def __init__(
        self, host: Host, client: Client, records: Records, job: Job, places: Iterator[Place]
    ) -> None:
        self.open_lines = 0
        self.open_bytes = 0
        self.obstacle = ""  # This is the error code that made a line wait, until the next line has a result.
        self._host = host
        self._client = client
        self._records = records
        self._job = job
        self._places = places
        self._next = deque[tuple[Place, int]]()  # Each has the number of its failures.
        # Lines that had to wait go last, since the cause may be theirs alone, such as their model.
        self._postponed = deque[tuple[Place, int]]()
        self._waiting = 0
        self._may_wait = 1  # It grows with each admission, so that a refusal meets few lines.
        self._paused_until = 0.0
        self._changed = asyncio.Event()
        self._suspects = asyncio.Lock()

    @property
    def wants_more(self) -> bool:
        """Whether it has lines left that could run now."""
        return bool(self._next) and monotonic() > self._paused_until + _PAUSE

    async def run(self) -> None:
        """Returns when every line has a result."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                if not self._next and (place := next(self._places, None)):
                    self._next.append((place, 0))
                if not self._next and self._postponed:
                    self._next.append(self._postponed.popleft())
                if not (self._next or self.open_lines):
                    return
                if self._next and self._may_send(self._next[0][0]):
                    place, failures = self._next.popleft()
                    self.open_lines += 1
                    self.open_bytes += place.size
                    tasks.create_task(self._run_line(place, failures, self._take_seat(failures)))
                    await asyncio.sleep(0)
                else:
                    self._changed.clear()
                    async with move_on_after(_RECHECK):
                        await self._changed.wait()

    def _may_send(self, place: Place) -> bool:
        is_due = self._waiting < self._may_wait and monotonic() >= self._paused_until
        return is_due and self._host.may_send(place.size)

    def _take_seat(self, failures: int) -> Callable[[], None]:
        """Counts a line as waiting, until the result is first called. A suspect holds up no other line."""
        seats = int(failures < _SUSPECT)
        self._waiting += seats

        def leave() -> None:
            nonlocal seats
            self._waiting, seats = self._waiting - seats, 0
            self._changed.set()

        return leave

    async def _run_line(self, place: Place, failures: int, leave_seat: Callable[[], None]) -> None:
        was_admitted = False

        def admitted() -> None:
            nonlocal was_admitted
            was_admitted = True
            self._may_wait = min(self._may_wait + 1, _MOST_WAITING)
            leave_seat()

        job, request_id = self._job, new_id()
        try:
            async with self._suspects if failures >= _SUSPECT else nullcontext():
                custom_id, reply = await self._send(place, request_id, admitted)
            may_be_listed_later = reply.code == "model_not_found" and not self._client.knows_all_models
            if may_be_listed_later or _must_wait(reply, was_admitted):
                self._pause(place, failures, reply.code or f"status_{reply.status}")
            elif was_admitted and reply.status >= 500 and failures + 1 < _MOST_FAILURES:
                await asyncio.sleep(_PAUSE * (failures + 1) / 4)
                self._next.appendleft((place, failures + 1))
            else:
                self.obstacle = ""
                facts = reply.status, custom_id, request_id, job.is_anthropic
                parsers = self._client.resources.parsers
                self._host.record(
                    place, await parsers.run(self._records.owner, result_of, reply.body, *facts)
                )
        except StorageError:
            self._pause(place, failures, "storage_unavailable")
        finally:
            leave_seat()
            self.open_lines -= 1
            self.open_bytes -= place.size

    async def _send(self, place: Place, request_id: str, admitted: Callable[[], None]) -> tuple[str, Reply]:
        parsers, owner, path = self._client.resources.parsers, self._records.owner, self._job.endpoint
        line = await self._records.content.read(self._job.input, place.offset, place.size)
        try:
            custom_id, body = await parsers.run(owner, request_of, line, path)
        except Refused as error:
            return await parsers.run(owner, custom_id_of, line, path), error_reply(error)
        del line
        return custom_id, await self._client.post(path, self._host.secret(), request_id, body, admitted)

    def _pause(self, place: Place, failures: int, obstacle: str) -> None:
        self.obstacle = obstacle
        self._postponed.append((place, failures))
        self._may_wait, self._paused_until = 1, monotonic() + _PAUSE


def _must_wait(reply: Reply, was_admitted: bool) -> bool:
    """Whether the reply is about the fleet or the key, and says nothing of the line."""
    if was_admitted and not reply.met_ready_server:
        return reply.status == 429 or reply.status >= 500
    if was_admitted:
        # A line that crashes the last server gets `no_endpoint`, and that must count against it.
        return reply.status in (429, 503) and reply.code != "no_endpoint"
    return reply.status in (401, 429, 503) and reply.code != "request_exceeds_budget"
