"""Validates a job's input, and orders its lines so that those with a common prefix are neighbours."""

import asyncio
import heapq
import struct
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from xxhash import xxh3_128_intdigest

from llmproxy.batches.records import Job, Problem, Records
from llmproxy.protocol.batch_lines import MAX_LINES, is_blank, repeated, survey
from llmproxy.protocol.errors import Refused
from llmproxy.relay.parser_pool import ParserPool

_MAX_PROBLEMS = 100
# Every key's jobs wait while one file is read, and a gibibyte of line feeds would take many minutes.
_MAX_WITH_BLANKS = 5 * MAX_LINES
_STEP = 2048  # So many lines are sorted or merged in one turn of the event loop.
_PLACE = struct.Struct("!III")


class Place(NamedTuple):
    """Where a request is in the input file."""

    number: int  # It counts requests from 0, and so skips blank lines.
    offset: int
    size: int


class Invalid(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems


class Order:
    """The places of a job's requests, in the order for sending. They are packed, since there may be many."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed) // _PLACE.size

    def __iter__(self) -> Iterator[Place]:
        return map(Place._make, _PLACE.iter_unpack(self._packed))


async def read_lines(records: Records, job: Job, longest: int) -> AsyncIterator[tuple[int, int, bytes]]:
    """Gives each line that is not blank, with its line number and offset. Raises `Invalid`."""
    line, number, offset = bytearray(), 1, 0
    async for piece in records.content.pieces([job.input]):
        for index, part in enumerate(piece.split(b"\n")):
            if index:
                if not is_blank(whole := bytes(line)):
                    yield number, offset, whole
                number, offset = number + 1, offset + len(line) + 1
                line.clear()
                if number > _MAX_WITH_BLANKS:
                    message = f"The file has over {_MAX_WITH_BLANKS} lines, counting blank ones."
                    raise Invalid([Problem(code="too_many_lines", message=message, line=number)])
                if number % 128 == 0:
                    await asyncio.sleep(0)
            line += part
            if len(line) > longest:
                message = f"The line is longer than {longest} bytes (limits.max_body)."
                raise Invalid([Problem(code="line_too_large", message=message, line=number)])
    if not is_blank(whole := bytes(line)):
        yield number, offset, whole


async def find_order(records: Records, job: Job, parsers: ParserPool, longest: int) -> Order:
    """Raises `Invalid`."""
    runs: list[list[bytes]] = [[]]
    seen, problems = set[int](), list[Problem]()
    async for number, offset, line in read_lines(records, job, longest):
        if len(seen) == MAX_LINES:
            message = f"A batch may have at most {MAX_LINES} requests."
            raise Invalid([*problems, Problem(code="too_many_requests", message=message, line=number)])
        try:
            custom_id, key = await parsers.run(records.owner, survey, line, job.endpoint)
            if (digest := xxh3_128_intdigest(custom_id.encode())) in seen:
                raise repeated(custom_id)
        except Refused as error:
            if error.status >= 500:
                raise
            problems.append(Problem(code=error.code, message=error.message, line=number))
            if len(problems) == _MAX_PROBLEMS or error.code == "invalid_encoding":
                break
            continue
        runs[-1].append(key + _PLACE.pack(len(seen), offset, len(line)))
        seen.add(digest)
        if len(runs[-1]) == _STEP:
            runs[-1].sort()
            runs.append([])
    if problems or not seen:
        raise Invalid(problems or [Problem(code="empty_file", message="The file has no requests.")])
    runs[-1].sort()
    packed = bytearray()
    for count, entry in enumerate(heapq.merge(*runs)):
        packed += entry[-_PLACE.size :]
        if count % _STEP == 0:
            await asyncio.sleep(0)
    return Order(bytes(packed))
