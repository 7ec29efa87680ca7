"""What is stored of files and jobs.

A job's record is in the same space as content, so that one write saves new results together with the record
that counts them. Each run of a job appends to extents of its own. So even if two replicas run a job for a
moment, whichever record is written last has each line at most once.
"""

import time
from collections.abc import Sequence

from pydantic import BaseModel

from llmproxy.batches.content import SPACE, Content
from llmproxy.protocol.batch_calls import Extent
from llmproxy.protocol.batch_lines import room_for_unrun
from llmproxy.storage import Storage

FILES = "batch-files"
# These three only list jobs, in the order in which they were made.
OPENAI_JOBS = "batch-jobs"
ANTHROPIC_JOBS = "batch-message-jobs"
OPEN_JOBS = "batch-open"
MAX_LISTED = 10_000


class File(BaseModel):
    id: str
    filename: str
    purpose: str
    created_at: int
    expires_at: int
    extents: list[Extent]
    lines: int = 0  # An input has at most so many requests.


class Problem(BaseModel):
    code: str
    message: str
    line: int | None = None


class Job(BaseModel):
    id: str
    key: str  # The fingerprint of the key that made it.
    is_anthropic: bool
    endpoint: str
    input_file_id: str
    input: Extent
    lines: int  # It has at most so many requests. `total` is exact, but known only after validation.
    completion_window: str
    metadata: dict[str, str] | None
    keep_results: float
    created_at: int
    expires_at: int
    status: str = "validating"
    reached: dict[str, int] = {}  # When it came to each status.
    problems: list[Problem] = []
    total: int = 0
    counts: dict[str, int] = {}  # by the kind of result
    tokens: tuple[int, ...] = (0, 0, 0, 0)
    output: list[Extent] = []
    errors: list[Extent] = []
    done: list[Extent] = []  # These have the numbers of the lines that have a result.
    runner: str = ""
    beat: int = 0  # It changes for as long as the runner lives.

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def lifetime(self) -> float:
        """The seconds from now for which its records must be kept."""
        return self.keep_results + (0 if self.has_ended else max(self.expires_at - time.time(), 0) + 3600)

    @property
    def reserve(self) -> int:
        """The bytes that are kept free for it, so that it can end if it is cancelled or expires."""
        left = (self.total or self.lines) - sum(self.counts.values())
        return 0 if self.has_ended else room_for_unrun(left, self.input.size * left // self.lines)

    def reach(self, status: str) -> None:
        self.status = status
        self.reached.setdefault(status, int(time.time()))

    def file_id(self, kind: str) -> str:
        return f"file-{self.id.partition('_')[2]}-{kind}"


class Records:
    """The files and jobs of one key name. Every method may raise `StorageError`."""

    def __init__(self, storage: Storage, owner: str) -> None:
        self.storage = storage
        self.owner = owner
        self.content = Content(storage, owner)

    async def ids(self, space: str) -> list[str]:
        """The oldest comes first. Each running job may add two files to a full list."""
        return [each.name for each in await self.storage.oldest(space, self.owner, 2 * MAX_LISTED)]

    async def files(self, ids: Sequence[str]) -> list[File]:
        values = await self.storage.get(FILES, self.owner, ids)
        return [File.model_validate_json(value) for value in values if value]

    async def add_file(
        self, name: str, filename: str, purpose: str, extents: list[Extent], keep: float, lines: int = 0
    ) -> File:
        now = int(time.time())
        file = File(
            id=name,
            filename=filename,
            purpose=purpose,
            created_at=now,
            expires_at=now + int(keep),
            extents=extents,
            lines=lines,
        )
        await self.save_file(file, keep)
        return file

    async def save_file(self, file: File, keep: float) -> None:
        await self.content.renew(file.extents, keep)
        await self.storage.put(FILES, self.owner, {file.id: file.model_dump_json().encode()}, keep)

    async def delete_file(self, file: File) -> None:
        await self.content.delete(file.extents)
        await self.storage.delete(FILES, self.owner, [file.id])

    async def jobs(self, ids: Sequence[str]) -> list[Job]:
        """A cancellation is a record of its own, because only its runner writes a job's record."""
        values = await self.storage.get(SPACE, self.owner, [*ids, *(f"{name}:cancel" for name in ids)])
        jobs = []
        for value, cancelled_at in zip(values[: len(ids)], values[len(ids) :], strict=True):
            if value:
                jobs.append(job := Job.model_validate_json(value))
                if cancelled_at and not job.has_ended:
                    job.status, job.reached["cancelling"] = "cancelling", int(cancelled_at)
        return jobs

    async def open_jobs(self) -> list[Job]:
        """It also removes the entries of jobs whose making was interrupted."""
        listed = await self.storage.oldest(OPEN_JOBS, self.owner, MAX_LISTED)
        jobs = await self.jobs([each.name for each in listed])
        found, long_ago = {job.id for job in jobs}, time.time() - 3600
        if lost := [each.name for each in listed if each.name not in found and each.written < long_ago]:
            await self.storage.delete(OPEN_JOBS, self.owner, lost)
        return jobs

    async def add_job(self, job: Job) -> None:
        """The job exists only after the last write, so it cannot exist without being run."""
        for space in (OPEN_JOBS, ANTHROPIC_JOBS if job.is_anthropic else OPENAI_JOBS):
            await self.storage.put(space, self.owner, {job.id: b"1"}, job.lifetime)
        await self.save_job(job, {})

    async def save_job(self, job: Job, content: dict[str, bytes]) -> None:
        await self.storage.put(
            SPACE, self.owner, {**content, job.id: job.model_dump_json().encode()}, job.lifetime
        )

    async def cancel_job(self, job: Job) -> None:
        await self.storage.put(SPACE, self.owner, {f"{job.id}:cancel": b"%d" % time.time()}, job.lifetime)

    async def close_job(self, job: Job) -> None:
        """Removes what only a running job needs."""
        await self.content.delete([*job.done, job.input] if job.is_anthropic else job.done)
        await self.storage.delete(SPACE, self.owner, [f"{job.id}:cancel"])
        await self.storage.delete(OPEN_JOBS, self.owner, [job.id])

    async def delete_message_batch(self, job: Job) -> None:
        await self.content.delete(job.output)
        await self.storage.delete(SPACE, self.owner, [job.id])
        await self.storage.delete(ANTHROPIC_JOBS, self.owner, [job.id])
