"""Keeps files and results within `batches.max_storage`, and off the disk's last tenth."""

import asyncio
import shutil
from collections import Counter
from pathlib import Path

from llmproxy.batches.content import SPACE
from llmproxy.batches.records import Job, Records
from llmproxy.protocol.errors import Refused
from llmproxy.storage import Storage, StorageError

# With several keys, one may fill these parts of what the others leave. Results get more than uploads, so that
# a key's jobs can still run once its uploads are refused.
_UPLOADS_SHARE = 0.75
_RESULTS_SHARE = 0.9
_IN_MEMORY = 256 * 2**20


class Room:
    def __init__(self, storage: Storage, folder: Path | None, is_in_memory: bool) -> None:
        self._storage = storage
        self._folder = folder
        self._is_in_memory = is_in_memory
        self.max_storage = 0
        self.is_shared = False
        self._reserves = Counter[str]()  # by the key's name
        self._adding = asyncio.Lock()

    def note_open_jobs(self, jobs: dict[str, list[Job]]) -> None:
        """Takes those of all keys, by the key's name."""
        self._reserves = Counter({owner: _reserve_of(its) for owner, its in jobs.items()})

    async def add_job(self, records: Records, job: Job) -> None:
        """Raises `Refused` unless there is room for the job to end, beside the key's other jobs."""
        async with self._adding:
            self._reserves[records.owner] = _reserve_of(await records.open_jobs())
            await self.check(records.owner, job.reserve, is_upload=False)
            await records.add_job(job)
            self._reserves[records.owner] += job.reserve

    async def check(self, owner: str, size: int, *, is_upload: bool) -> None:
        """Raises `Refused` unless the key may store so many more bytes."""
        reserves = self._reserves.copy()
        sizes = Counter(await self._storage.sizes(SPACE)) + reserves
        own = sizes.pop(owner, 0)
        limit = min(self.max_storage, _IN_MEMORY) if self._is_in_memory else self.max_storage
        share = (_UPLOADS_SHARE if is_upload else _RESULTS_SHARE) if self.is_shared else 1
        if own + size > (limit - sum(sizes.values())) * share:
            cause = "batches.max_storage" if limit == self.max_storage else "the gateway has no data folder"
            message = f"This key has no more room for files ({cause}). Delete some that it has."
            raise Refused(413, "storage_full", message)
        if self._folder:
            try:
                disk = await asyncio.to_thread(shutil.disk_usage, self._folder)
            except OSError as error:
                raise StorageError(f"The data folder cannot be read: {error}") from None
            if disk.free - size - reserves.total() < (disk.used + disk.free) / 10:
                raise Refused(413, "disk_full", "Files may not take the last tenth of the gateway's disk.")


def _reserve_of(jobs: list[Job]) -> int:
    return sum(job.reserve for job in jobs)
