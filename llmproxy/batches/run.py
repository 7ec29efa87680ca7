"""One run of a job: from taking it on, until it has ended or this process lets go of it."""

import asyncio
import logging
import secrets
import struct
import time
from collections import Counter
from contextlib import suppress
from typing import Any, Protocol

from llmproxy.batches.client import Client
from llmproxy.batches.content import Appender
from llmproxy.batches.feeder import Feeder
from llmproxy.batches.order import Invalid, Place, find_order, read_lines
from llmproxy.batches.records import Job, Problem, Records
from llmproxy.batches.room import Room
from llmproxy.config.schema import ClientKey
from llmproxy.dispatch.keyring import Keyring
from llmproxy.protocol.batch_lines import MAX_FILE, MAX_LINES, LineResult, custom_id_of, result_of_unrun
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.ids import new_id
from llmproxy.relay.fair_semaphore import FairSemaphore
from llmproxy.storage import StorageError
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_BEAT = 1.0
_SHORTEST_BEAT = 0.05
_MOST_UNSAVED = 4 * 2**20
# A replica that has just started, or just found the store again, may not have all keys yet.
_REVOKED_AFTER = 2.0
_NUMBER = struct.Struct("!I")


class Runner(Protocol):
    """What the runs of one process share."""

    keyring: Keyring
    room: Room
    ordering: FairSemaphore
    results: Counter[tuple[str, str]]

    def has_turn(self, run: "Run", key: ClientKey | None, size: int) -> bool: ...


class _TakenOver(Exception):
    """Another process runs the job now."""


class Run:
    def __init__(self, runner: Runner, client: Client, records: Records, job: Job) -> None:
        self.job = job
        self.owner = records.owner
        self.feeder: Feeder | None = None
        self.changed = asyncio.Event()
        self._runner = runner
        self._client = client
        self._records = records
        self._name = secrets.token_hex(8)
        self._earlier = job.model_copy(deep=True)
        self._output, self._errors, self._done = Appender(), Appender(), Appender()
        self._has_result = bytearray(MAX_LINES // 8)
        self._ending = ""  # The status that it is stopping for.
        self._is_stopping = asyncio.Event()
        self._storage_error = ""  # This is the code of the reason why results cannot be stored now.
        self._room_checked_at = 0.0
        self._began_at = self._key_seen_at = time.monotonic()

    async def run(self) -> None:
        """Raises `StorageError` only if it could not take the job on."""
        with suppress(_TakenOver):
            await self._save()
            work = asyncio.create_task(self._work())
            work.add_done_callback(lambda _: self.changed.set())
            try:
                while not work.done():
                    await self._beat()
                work.result()
                while not await self._end():
                    await asyncio.sleep(_BEAT)
            finally:
                work.cancel()
                await asyncio.wait([work])

    async def let_go(self) -> None:
        """Saves the last results after `run` was cancelled, so that the next process can go on at once."""
        with suppress(_TakenOver, StorageError):
            await self._save(is_leaving=True)

    def progress(self) -> dict[str, Any]:
        """The rate is in lines a second, since this run began."""
        job, seconds = self.job, max(time.monotonic() - self._began_at, 1)
        ended, succeeded = sum(job.counts.values()), job.counts.get("succeeded", 0)
        rate = (ended - sum(self._earlier.counts.values())) / seconds
        counts = {"left": job.total - ended, "completed": succeeded, "failed": ended - succeeded}
        obstacle = self._storage_error or (self.feeder and self.feeder.obstacle) or None
        return {"id": job.id, "key": self.owner, "rate": rate, "obstacle": obstacle, **counts}

    # What the feeder needs.

    def secret(self) -> str:
        return self._runner.keyring.stand_in(self.job.key) if self.job.key else ""

    def may_send(self, size: int) -> bool:
        if self._storage_error or self._unsaved > _MOST_UNSAVED or not self._is_admitted():
            return False
        return self._runner.has_turn(self, self._runner.keyring.find(self.job.key), size)

    def record(self, place: Place, result: LineResult) -> None:
        job = self.job
        (self._output if job.is_anthropic or result.kind == "succeeded" else self._errors).append(result.text)
        self._done.append(_NUMBER.pack(place.number))
        self._mark(place.number)
        job.counts[result.kind] = job.counts.get(result.kind, 0) + 1
        job.tokens = tuple(map(sum, zip(job.tokens, result.tokens, strict=True)))
        self._runner.results[self.owner, result.kind] += 1
        self.changed.set()

    # The work.

    async def _work(self) -> None:
        while True:
            try:
                await self._give_all_results()
                return
            except* Invalid as errors:
                self._fail([each for error in errors.exceptions for each in getattr(error, "problems", ())])
            except* Refused as errors:
                if any(getattr(error, "status", 0) == 404 for error in errors.exceptions):
                    self._fail([Problem(code="input_lost", message="The input is no longer stored.")])
            except* StorageError:
                pass
            if self.job.problems and self.job.problems[0].code != "key_revoked":
                return
            await asyncio.sleep(_BEAT)

    async def _give_all_results(self) -> None:
        job, records, resources = self.job, self._records, self._client.resources
        async for piece in records.content.pieces(self._earlier.done):
            for (number,) in _NUMBER.iter_unpack(piece):
                self._mark(number)
        # A lower limit must not fail a job that has begun. Its long lines are then refused one by one.
        longest = MAX_FILE if "in_progress" in job.reached else resources.intake.largest
        async with self._runner.ordering.take(self.owner):
            order = await find_order(records, job, resources.parsers, longest)
        job.total = len(order)
        if not self._ending:
            job.reach("in_progress")
            self.changed.set()
            places = (place for place in order if not self._is_marked(place.number))
            await self._feed(Feeder(self, self._client, records, job, places))
        if sum(job.counts.values()) < job.total:
            await self._give_up_the_rest()
        elif self._ending == "expired":
            self._ending = ""

    async def _feed(self, feeder: Feeder) -> None:
        self.feeder = feeder
        tasks = [asyncio.create_task(feeder.run()), asyncio.create_task(self._is_stopping.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.feeder = None
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not tasks[0].cancelled():
            tasks[0].result()

    async def _give_up_the_rest(self) -> None:
        job, number = self.job, 0
        async for _, offset, line in read_lines(self._records, job, MAX_FILE):
            if not self._is_marked(number):
                custom_id = await self._client.resources.parsers.run(
                    self.owner, custom_id_of, line, job.endpoint
                )
                result = result_of_unrun(custom_id, new_id(), self._ending == "expired", job.is_anthropic)
                self.record(Place(number, offset, len(line)), result)
                while self._unsaved > _MOST_UNSAVED:
                    await asyncio.sleep(_SHORTEST_BEAT)
            number += 1

    def _fail(self, problems: list[Problem]) -> None:
        self.job.problems, self._ending = problems, "failed"
        self._is_stopping.set()

    def _mark(self, number: int) -> None:
        self._has_result[number >> 3] |= 1 << (number & 7)

    def _is_marked(self, number: int) -> bool:
        return bool(self._has_result[number >> 3] & 1 << (number & 7))

    # Saving, and the reasons to stop.

    @property
    def _unsaved(self) -> int:
        return self._output.unsaved + self._errors.unsaved

    def _is_admitted(self) -> bool:
        keyring = self._runner.keyring
        return keyring.find(self.job.key) is not None if self.job.key else keyring.is_open

    async def _beat(self) -> None:
        await asyncio.sleep(_SHORTEST_BEAT)
        async with move_on_after(_BEAT):
            await self.changed.wait()
        self.changed.clear()
        try:
            await self._save()
            if time.monotonic() - self._room_checked_at >= _BEAT:
                self._room_checked_at = time.monotonic()
                await self._runner.room.check(self.owner, 0, is_upload=False)
                self._storage_error = ""
        except (StorageError, Refused) as error:
            if not self._storage_error:
                log.warning("The batch %s waits until its results can be stored: %s", self.job.id, error)
            self._storage_error = error.code if isinstance(error, Refused) else "storage_unavailable"
            if isinstance(error, StorageError):
                self._key_seen_at = time.monotonic()

    async def _save(self, *, is_leaving: bool = False, ending: str = "") -> None:
        job, earlier = self.job, self._earlier
        stored = await self._records.jobs([job.id])
        if not stored or stored[0].has_ended:
            raise _TakenOver
        is_as_found = (stored[0].runner, stored[0].beat) == (earlier.runner, earlier.beat)
        if not (is_as_found or stored[0].runner == self._name):
            raise _TakenOver
        self._look_for_an_ending(stored[0])
        appenders = self._output, self._errors, self._done
        extents = [appender.extent for appender in appenders]
        job.output, job.errors, job.done = (
            [*before, extent] if extent.size else before
            for before, extent in zip((earlier.output, earlier.errors, earlier.done), extents, strict=True)
        )
        job.runner, job.beat = "" if is_leaving else self._name, job.beat + 1
        saved = job.model_copy(deep=True) if ending else job
        if ending:
            saved.reach(ending)
        await self._records.save_job(saved, {k: v for each in appenders for k, v in each.records().items()})
        for appender, extent in zip(appenders, extents, strict=True):
            appender.saved_up_to(extent.size)

    def _look_for_an_ending(self, stored: Job) -> None:
        if self._is_admitted():
            self._key_seen_at = time.monotonic()
        if self._ending:
            return
        if stored.status == "cancelling":
            self.job.reached["cancelling"] = stored.reached["cancelling"]
            self._ending = "cancelled"
        elif self.job.problems or time.monotonic() - self._key_seen_at > _REVOKED_AFTER:
            revoked = Problem(code="key_revoked", message="The key that made the batch was revoked.")
            self._fail(self.job.problems or [revoked])
        elif time.time() >= self.job.expires_at and self.job.status != "finalizing":
            self._ending = "expired"
        if self._ending:
            self._is_stopping.set()

    async def _end(self) -> bool:
        """Says whether the storage took it all. Each step is harmless twice."""
        job, records, ending = self.job, self._records, self._ending or "completed"
        try:
            if ending == "completed":
                job.reach("finalizing")
            await self._save()
            for kind, extents in (("output", job.output), ("error", job.errors)):
                if job.is_anthropic:
                    await records.content.renew(extents, job.keep_results)
                elif extents:
                    filename = f"{job.id}_{kind}.jsonl"
                    await records.add_file(
                        job.file_id(kind), filename, "batch_output", extents, job.keep_results
                    )
            await self._save(ending=ending)
        except StorageError:
            return False
        log.info(
            "The batch %s is %s, with %d of %d requests answered",
            job.id,
            ending,
            job.counts.get("succeeded", 0),
            job.total,
        )
        return True
