"""Answers the relays' questions about batches, and runs every job that no other process is running."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from llmproxy.batches.api import Api
from llmproxy.batches.client import Client
from llmproxy.batches.records import OPEN_JOBS, Job, Records
from llmproxy.batches.room import Room
from llmproxy.batches.run import Run
from llmproxy.clock import RunningClock
from llmproxy.config import schema
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.dispatch.keyring import fingerprint
from llmproxy.protocol.batch_calls import BatchAnswer, BatchQuestion
from llmproxy.protocol.errors import Refused
from llmproxy.relay.fair_semaphore import FairSemaphore, run_to_end
from llmproxy.storage import StorageError
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

_ABANDONED_AFTER = 4.0  # A job whose record has not changed for this long has lost its runner.
_BUSY_SCAN = 1.0
_IDLE_SCAN = 10.0
_CLOSE_TIMEOUT = 2.0
_URGENT = 3600.0  # A job that has less time left goes before its key's later ones.
# These three bound what one key has in one process.
_MOST_JOBS = 8
_MOST_LINES = 2048
_MOST_BYTES = 32 * 2**20


class Batches:
    def __init__(
        self, dispatcher: Dispatcher, clock: RunningClock, folder: Path | None, has_store: bool
    ) -> None:
        self._dispatcher = dispatcher
        self._clock = clock
        self._storage = dispatcher.services.storage
        self.keyring = dispatcher.keyring
        self.room = Room(self._storage, None if has_store else folder, not (has_store or folder))
        self.ordering = FairSemaphore(1)  # Ordering a large job takes tens of megabytes.
        self.results = Counter[tuple[str, str]]()  # by the key's name and the kind
        self._client: Client | None = None  # It is made for the first job.
        self._runs: dict[str, Run] = {}
        self._beats: dict[str, tuple[int, float]] = {}  # Of others' jobs, the last beat and when we saw it.
        self._has_news = asyncio.Event()
        self._tasks = Tasks()
        dispatcher.services.batches = self

    def configure(self, config: schema.Batches) -> None:
        self._config = config
        self.room.max_storage = config.max_storage

    async def start(self) -> None:
        self._tasks.keep_running(self._scan_forever)

    async def close(self) -> None:
        runs = list(self._runs.values())
        await self._tasks.close()
        async with move_on_after(_CLOSE_TIMEOUT):
            await asyncio.gather(*(run.let_go() for run in runs))
        if self._client:
            await self._client.close()

    def has_turn(self, run: Run, key: schema.ClientKey | None, size: int) -> bool:
        """Whether the job may send a line of this size now. Between keys, the dispatcher's queue decides."""
        if self._dispatcher.is_draining or not self._config.enabled:
            return False
        feeders = [(it.job, it.feeder) for it in self._runs.values() if it.owner == run.owner and it.feeder]
        urgent_before = min(run.job.expires_at, time.time() + _URGENT)
        if any(job.expires_at < urgent_before and feeder.wants_more for job, feeder in feeders):
            return False
        lines = sum(feeder.open_lines for _, feeder in feeders)
        if lines >= min((key and key.max_concurrent) or _MOST_LINES, _MOST_LINES):
            return False
        return not lines or size + sum(feeder.open_bytes for _, feeder in feeders) <= _MOST_BYTES

    def progress(self) -> list[dict[str, Any]]:
        return [run.progress() for run in self._runs.values()]

    def metrics(self) -> Iterator[Metric]:
        results = CounterMetricFamily(
            "llmproxy_batch_results", "Lines of batch jobs that got their result.", labels=("key", "result")
        )
        for labels, count in self.results.items():
            results.add_metric(labels, count)
        lines = GaugeMetricFamily(
            "llmproxy_batch_lines", "Lines of the jobs that run here.", labels=("key", "batch", "state")
        )
        for job in self.progress():
            for state in ("left", "completed", "failed"):
                lines.add_metric((job["key"], job["id"], state), job[state])
        yield from (family for family in (results, lines) if family.samples)

    async def answer(self, headers: Mapping[str, str], question: BatchQuestion) -> BatchAnswer:
        key = self.keyring.authenticate(headers)
        if not self._config.enabled:
            raise Refused(404, "batches_disabled", "This gateway runs no batch jobs (batches.enabled).")
        self.room.is_shared = self.keyring.has_several_names
        records = Records(self._storage, key.name if key else "")
        api = Api(records, self.room, fingerprint(key) if key else "", self._config.keep, self._has_news.set)
        try:
            # A change takes several writes, and must not stop between them because its client has left.
            return await run_to_end(asyncio.create_task(api.answer(question)))
        except StorageError:
            message = "The gateway cannot use its storage now; see its log."
            raise Refused(503, "storage_unavailable", message, retry_after=1) from None

    async def _scan_forever(self) -> None:
        await self._dispatcher.ready.wait()
        while True:
            self._has_news.clear()
            has_jobs = bool(self._beats or self._runs)
            with suppress(StorageError):
                has_jobs = self._config.enabled and not self._dispatcher.is_draining and await self._scan()
            async with move_on_after(_BUSY_SCAN if has_jobs else _IDLE_SCAN):
                await self._has_news.wait()

    async def _scan(self) -> bool:
        """Takes on the jobs that nobody runs, and says whether any job is open."""
        self.room.is_shared = self.keyring.has_several_names
        owners, beats, open_jobs = await self._storage.sizes(OPEN_JOBS), {}, {}
        for owner in owners:
            records = Records(self._storage, owner)
            jobs = open_jobs[owner] = await records.open_jobs()
            for rank, job in enumerate(sorted(jobs, key=lambda job: job.expires_at)):
                if run := self._runs.get(job.id):
                    if job.status == "cancelling":
                        run.changed.set()
                elif job.has_ended:
                    await records.close_job(job)
                elif (rank < _MOST_JOBS and self._has_place_for(owner)) or job.status == "cancelling":
                    seen = self._beats.get(job.id)
                    beats[job.id] = seen if seen and seen[0] == job.beat else (job.beat, time.monotonic())
                    if not job.runner or time.monotonic() - beats[job.id][1] >= _ABANDONED_AFTER:
                        self._take_on(records, job)
        self._beats = beats
        self.room.note_open_jobs(open_jobs)
        return bool(owners)

    def _has_place_for(self, owner: str) -> bool:
        """A job that runs is not stopped for one that is due sooner, so there are spare places for those."""
        return sum(run.owner == owner for run in self._runs.values()) < 2 * _MOST_JOBS

    def _take_on(self, records: Records, job: Job) -> None:
        self._client = self._client or Client(self._dispatcher, self._clock)
        self._runs[job.id] = Run(self, self._client, records, job)
        self._tasks.start(self._run(self._runs[job.id]))

    async def _run(self, run: Run) -> None:
        try:
            with suppress(StorageError):
                await run.run()
                self._has_news.set()
        finally:
            del self._runs[run.job.id]
