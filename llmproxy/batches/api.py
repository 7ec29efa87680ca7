"""Answers one key's requests to OpenAI's Files and Batches, and to Anthropic's Message Batches."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import orjson
from pydantic import BaseModel, Field, ValidationError

from llmproxy.batches.content import SPACE, chunks
from llmproxy.batches.objects import file_object, job_object
from llmproxy.batches.records import (
    ANTHROPIC_JOBS,
    FILES,
    MAX_LISTED,
    OPEN_JOBS,
    OPENAI_JOBS,
    File,
    Job,
    Records,
)
from llmproxy.batches.room import Room
from llmproxy.protocol.batch_calls import ApiCall, BatchAnswer, BatchQuestion, Discard, Extent, Read, Write
from llmproxy.protocol.batch_lines import ENDPOINTS, MAX_FILE, MAX_LINES, MESSAGES
from llmproxy.protocol.errors import Refused, quoted

Model = TypeVar("Model", bound=BaseModel)
Seconds = Annotated[int, Field(ge=1, le=30 * 86400)]

_MAX_OPEN_JOBS = 256
_UPLOAD_LIFETIME = 3600.0  # What a killed process leaves of an upload goes after this.
_LONGEST_WINDOW = 7 * 86400
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_FETCHED_AT_ONCE = 200


class _Form(BaseModel):
    filename: str
    purpose: str
    seconds: Seconds | None = Field(None, alias="expires_after[seconds]")


class _Expiry(BaseModel):
    seconds: Seconds


class _Order(BaseModel):
    input_file_id: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    endpoint: str
    completion_window: str = "24h"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = (
        Field(default=None, max_length=16)
    )
    output_expires_after: _Expiry | None = None


class Api:
    """Its methods raise `Refused` and `StorageError`."""

    def __init__(
        self, records: Records, room: Room, key: str, keep: float, on_job: Callable[[], None]
    ) -> None:
        self._records = records
        self._room = room
        self._key = key
        self._keep = keep
        self._on_job = on_job

    async def answer(self, question: BatchQuestion) -> BatchAnswer:
        content = self._records.content
        if isinstance(question, Read):
            return await content.read(*question)
        if isinstance(question, Write):
            await self._write(*question)
        elif isinstance(question, Discard):
            await content.delete([question.upload])
        else:
            try:
                answer = await self._route(question)
            except Refused:
                await content.delete([question.upload] if question.upload else [])
                raise
            return orjson.dumps(answer) if isinstance(answer, dict) else answer
        return b""

    async def _route(self, call: ApiCall) -> dict[str, object] | list[Extent]:
        collection, name, action = call.address
        is_anthropic, query = collection == "messages/batches", dict(parse_qsl(call.query))
        match call.method, collection, bool(name), action:
            case "POST", "files", False, "" if call.upload:
                return file_object(await self._add_file(_read(_Form, call.body), call.upload))
            case "GET", "files", False, "":
                return await self._list_files(query)
            case "GET", "files", True, "":
                return file_object(await self._file(name))
            case "GET", "files", True, "content":
                return (await self._file(name)).extents
            case "DELETE", "files", True, "":
                await self._delete_file(await self._file(name))
                return {"id": name, "object": "file", "deleted": True}
            case "POST", "batches", False, "":
                return job_object(await self._add_batch(_read(_Order, call.body)))
            case "POST", "messages/batches", False, "" if call.upload:
                return job_object(await self._add_message_batch(call.upload))
            case "GET", _, False, "":
                return await self._list_jobs(query, is_anthropic)
            case "GET", _, True, "":
                return job_object(await self._job(name, is_anthropic))
            case "POST", "batches" | "messages/batches", True, "cancel":
                if (job := await self._job(name, is_anthropic)).status in ("validating", "in_progress"):
                    await self._records.cancel_job(job)
                    self._on_job()
                return job_object(await self._job(name, is_anthropic))
            case "GET", "messages/batches", True, "results":
                return (await self._ended_message_batch(name)).output
            case "DELETE", "messages/batches", True, "":
                await self._records.delete_message_batch(await self._ended_message_batch(name))
                return {"id": name, "message_batch_id": name, "type": "message_batch_deleted"}
        raise Refused(405, "method_not_allowed", f"This route does not take {quoted(call.method)}.")

    # Files.

    async def _write(self, so_far: Extent, data: bytes, announced: int) -> None:
        records, size = self._records, max(so_far.size + len(data), announced)
        if size > MAX_FILE:
            raise Refused(413, "file_too_large", f"A file may have at most {MAX_FILE} bytes.")
        await self._room.check(records.owner, size - so_far.size, is_upload=True)
        if data:
            await records.storage.put(SPACE, records.owner, chunks(*so_far, data), _UPLOAD_LIFETIME)

    async def _add_file(self, form: _Form, upload: Extent) -> File:
        if form.purpose != "batch":
            raise Refused(400, "invalid_purpose", "This gateway keeps only files whose `purpose` is `batch`.")
        await self._check_count(FILES, MAX_LISTED, "files")
        lines = await self._count_lines(upload)  # This fails if the start of a very slow upload has expired.
        keep = min(form.seconds or self._keep, self._keep)
        return await self._records.add_file(
            f"file-{upload.name}", form.filename, form.purpose, [upload], keep, lines
        )

    async def _count_lines(self, upload: Extent) -> int:
        breaks = sum([piece.count(b"\n") async for piece in self._records.content.pieces([upload])])
        return min(breaks + 1, MAX_LINES)

    async def _file(self, name: str) -> File:
        if not (files := await self._records.files([name])):
            raise Refused(404, "file_not_found", f"The file {quoted(name)} was not found.")
        return files[0]

    async def _delete_file(self, file: File) -> None:
        for job in await self._records.open_jobs():
            if job.input_file_id == file.id and not job.has_ended:
                raise Refused(400, "file_in_use", f"The batch {job.id} needs this file until it has ended.")
        await self._records.delete_file(file)

    async def _list_files(self, query: dict[str, str]) -> dict[str, object]:
        async def fetch(ids: Sequence[str]) -> list[dict[str, object]]:
            files = await self._records.files(ids)
            return [file_object(file) for file in files if query.get("purpose", file.purpose) == file.purpose]

        ids = (await self._records.ids(FILES))[:: 1 if query.get("order") == "asc" else -1]
        return await _page(ids, query.get("after"), _limit(query, MAX_LISTED, MAX_LISTED), fetch)

    # Jobs.

    async def _add_batch(self, order: _Order) -> Job:
        if order.endpoint not in ENDPOINTS:
            raise Refused(400, "invalid_endpoint", f"`endpoint` must be one of {', '.join(ENDPOINTS)}.")
        if (file := await self._file(order.input_file_id)).purpose != "batch":
            raise Refused(400, "invalid_purpose", "The input file's `purpose` must be `batch`.")
        job = await self._new_job(order, file.extents[0], file.lines, is_anthropic=False)
        if file.expires_at < job.expires_at + 3600:
            # The content must outlast the job, and for so long its key must be able to delete it.
            file.expires_at = job.expires_at + 3600
            await self._records.save_file(file, file.expires_at - time.time())
        return await self._submit(job)

    async def _add_message_batch(self, upload: Extent) -> Job:
        order = _Order(input_file_id="none", endpoint=MESSAGES)
        job = await self._new_job(order, upload, await self._count_lines(upload), is_anthropic=True)
        job.total = job.lines
        await self._records.content.renew([upload], job.lifetime)
        return await self._submit(job)

    async def _new_job(self, order: _Order, source: Extent, lines: int, is_anthropic: bool) -> Job:
        found = re.fullmatch(r"([0-9]{1,6})([smhd])", order.completion_window)
        if not found or not 0 < (window := int(found[1]) * _UNITS[found[2]]) <= _LONGEST_WINDOW:
            raise Refused(400, "invalid_window", "`completion_window` must be a time like `24h`, up to `7d`.")
        await self._check_count(OPEN_JOBS, _MAX_OPEN_JOBS, "unfinished batches")
        await self._check_count(ANTHROPIC_JOBS if is_anthropic else OPENAI_JOBS, MAX_LISTED, "batches")
        now, expiry = int(time.time()), order.output_expires_after
        return Job(
            id=f"{'msgbatch' if is_anthropic else 'batch'}_{secrets.token_hex(12)}",
            key=self._key,
            is_anthropic=is_anthropic,
            input=source,
            lines=lines,
            keep_results=min(expiry.seconds, self._keep) if expiry else self._keep,
            created_at=now,
            expires_at=now + window,
            **order.model_dump(exclude={"output_expires_after"}),
        )

    async def _submit(self, job: Job) -> Job:
        try:
            await self._room.add_job(self._records, job)
        finally:
            self._on_job()  # It may have been written in spite of an error.
        return job

    async def _job(self, name: str, is_anthropic: bool) -> Job:
        jobs = await self._records.jobs([name])
        if not jobs or jobs[0].is_anthropic != is_anthropic:
            raise Refused(404, "batch_not_found", f"The batch {quoted(name)} was not found.")
        return jobs[0]

    async def _ended_message_batch(self, name: str) -> Job:
        if not (job := await self._job(name, is_anthropic=True)).has_ended:
            raise Refused(400, "batch_not_ended", "The batch has not ended yet.")
        return job

    async def _list_jobs(self, query: dict[str, str], is_anthropic: bool) -> dict[str, object]:
        async def fetch(ids: Sequence[str]) -> list[dict[str, object]]:
            return list(map(job_object, await self._records.jobs(ids)))

        ids = await self._records.ids(ANTHROPIC_JOBS if is_anthropic else OPENAI_JOBS)
        limit = _limit(query, 20, 1000 if is_anthropic else 100)
        if before := query.get("before_id"):
            return await _page(ids, before, limit, fetch, step=-1)
        return await _page(ids[::-1], query.get("after") or query.get("after_id"), limit, fetch)

    async def _check_count(self, space: str, limit: int, things: str) -> None:
        if await self._records.storage.oldest(space, self._records.owner, 1, skip=limit - 1):
            raise Refused(400, "too_many_objects", f"A key may have {limit} {things}.")


async def _page(
    ids: list[str],
    after: str | None,
    limit: int,
    fetch: Callable[[Sequence[str]], Awaitable[list[dict[str, Any]]]],
    step: int = 1,
) -> dict[str, object]:
    """A client that deletes what it lists names a cursor that is gone. Then all that is left follows it."""
    start = ids.index(after) + 1 if after in ids else 0
    found, size = [], min(limit + 1, _FETCHED_AT_ONCE)
    for at in range(start, len(ids), size):
        found += await fetch(ids[at : at + size])
        if len(found) > limit:
            break
    data = found[:limit][::step]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {
        "object": "list",
        "data": data,
        "has_more": len(found) > limit,
        "first_id": first,
        "last_id": last,
    }


def _limit(query: dict[str, str], default: int, most: int) -> int:
    text = query.get("limit", str(default))
    if not (re.fullmatch("[0-9]{1,6}", text) and 0 < int(text) <= most):
        raise Refused(400, "invalid_limit", f"`limit` must be from 1 to {most}.")
    return int(text)


def _read(model: type[Model], body: bytes) -> Model:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        place = quoted(".".join(map(str, first["loc"]))) if first["loc"] else "The body"
        raise Refused(400, "invalid_body", f"{place}: {first['msg']}.") from None
