"""A trace of requests in Mooncake's format, which is one JSON object a line, and its reader.

A recording is such a trace with more members. Other programs read it too, and set these rules:

- There is one id for each `BLOCK_TOKENS` of a prompt, and one for the rest (GuideLLM).
- An id always stands for the same number of tokens (aiperf), and fits in 31 bits (GuideLLM).
- Every line has the same members, and none is null, since GuideLLM takes their types from the first lines.
  So `UNKNOWN` stands in the file where a `Line` has None.
- No member is called `session_id`, `delay`, `type` or `duration`, which mean other things to them. Given a
  `session_id`, aiperf would put all earlier turns in front of a prompt that has them already.
"""

import gzip
import io
import zlib
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BeforeValidator, Field, TypeAdapter, ValidationError

from llmproxy.errors import CommandError

BLOCK_TOKENS = 512
MAX_TOKENS = 2**24
MAX_LINE = 2**20
UNKNOWN = -1

_Milliseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
_Number = Annotated[int, Field(ge=0)]
_OR_UNKNOWN = BeforeValidator(lambda value: None if value == UNKNOWN else value)


@dataclass(slots=True)
class Line:
    """One request of a trace. A public trace has only the first four members.

    Names are replaced by numbers, which count from 0 in each run.
    """

    timestamp: _Milliseconds  # When it arrived.
    input_length: Annotated[int, Field(gt=0, le=MAX_TOKENS)]
    output_length: _Tokens  # A recording has 1 if there was no output, since engines refuse to make none.
    # Two prompts that have the same id are equal up to that block's end. Tokens past the last id are unique.
    hash_ids: tuple[int, ...] = ()

    # An earlier line's prompt begins with the same `shared_length` tokens. Unless those are whole blocks,
    # they end inside its block `shared_id`, so this prompt's block at that place begins as that one does.
    shared_length: _Tokens = 0
    shared_id: Annotated[int | None, _OR_UNKNOWN] = None

    conversation: Annotated[
        int | str | None, Field(validation_alias=AliasChoices("conversation", "session_id"))
    ] = None
    has_session: bool = True  # The client named its conversation in the session header.
    key: _Number = 0
    model: _Number = 0
    api: str = "chat"  # A value of `protocol.routes.Api`.
    stream: bool = True
    criticality: str = "standard"
    max_tokens: _Number = 0  # 0 if the client set no limit.
    sequences: Annotated[int, Field(gt=0)] = 1  # The replies that it asked for. `output_length` is their sum.

    status: int = 200  # 499 if the client left before it got one.
    is_whole: bool = True  # The client got all of a good reply. Otherwise `output_length` falls short.
    is_estimated: bool = False  # The lengths are the gateway's estimates, and not the engine's counts.
    attempts: _Number = 1
    cached_tokens: Annotated[_Tokens | None, _OR_UNKNOWN] = None  # As the engine reported them, if it did.
    predicted_cached: _Tokens = 0  # As the gateway expected them.
    # These three count from `timestamp`.
    queued_ms: _Milliseconds = 0.0  # The wait in the gateway, held or not.
    first_token_ms: Annotated[_Milliseconds | None, _OR_UNKNOWN] = None  # Only a stream has one.
    total_ms: _Milliseconds | None = None

    pool: _Number = 0
    endpoint: Annotated[_Number | None, _OR_UNKNOWN] = None  # Of the last attempt. Each rank counts as one.
    cache_size: _Number = 0  # The tokens that this engine says its KV cache holds, or 0.
    servers: _Number = 0  # The engines that were ready for the model when the request ended.
    scheduler: str = ""  # A preset's name, or `custom`.
    holds: bool = False  # Whether the pool holds requests while its engines are overloaded.
    max_in_flight: Annotated[int | None, _OR_UNKNOWN] = None
    run: int = 0  # It is drawn anew whenever a gateway begins to record.


_LINE = TypeAdapter(Line)


def read_trace(path: Path) -> list[Line]:
    """Gives the requests in order of arrival, the first at 0. Raises `CommandError`.

    If the file has several runs, each follows the end of the one before, and shares no block or conversation
    with it.
    """
    runs: defaultdict[int, list[Line]] = defaultdict(list)
    try:
        for line in _lines(path):
            runs[line.run].append(line)
    except (OSError, EOFError, zlib.error) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not runs:
        raise CommandError(f"{path} has no requests")
    trace: list[Line] = []
    end, free_id = 0.0, 0
    for run in runs.values():
        run.sort(key=lambda line: line.timestamp)
        shift = end - run[0].timestamp
        for line in run:
            line.timestamp += shift
        if trace:
            _set_apart(run, free_id)
        if len(runs) > 1:
            end = max(line.timestamp + (line.total_ms or 0) for line in run)
            free_id = max(free_id, *(max(line.hash_ids, default=0) + 1 for line in run))
        trace += run
    return trace


def previous_turns(trace: Sequence[Line]) -> list[int | None]:
    """Gives, for each request, the index of the one whose reply its client waited for, if there is one.

    That is the last of its conversation to end before it arrived. So requests that ran side by side do not
    wait for each other. A request whose end is not known is taken to have ended at once.
    """
    ends: defaultdict[int | str, list[tuple[float, int]]] = defaultdict(list)
    previous: list[int | None] = []
    for index, line in enumerate(trace):
        if line.conversation is None:
            previous.append(None)
            continue
        earlier = ends[line.conversation]
        ended = bisect_right(earlier, (line.timestamp, index))
        previous.append(earlier[ended - 1][1] if ended else None)
        insort(earlier, (line.timestamp + (line.total_ms or 0), index))
    return previous


def _set_apart(run: list[Line], free_id: int) -> None:
    shift = free_id - min(min(line.hash_ids, default=free_id) for line in run)
    for line in run:
        if shift > 0:
            line.hash_ids = tuple(block + shift for block in line.hash_ids)
            line.shared_id = None if line.shared_id is None else line.shared_id + shift
        if line.conversation is not None:
            line.conversation = f"{line.run}-{line.conversation}"


def _lines(path: Path) -> Iterator[Line]:
    with path.open("rb") as file:
        content = io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
        # PowerShell saves a command's output as UTF-16.
        encoding = "utf-16" if content.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with io.TextIOWrapper(content, encoding, errors="replace") as texts:
            has_lines = False
            for number, text in enumerate(iter(lambda: texts.readline(MAX_LINE), ""), 1):
                if text.isspace():
                    continue
                try:
                    yield _LINE.validate_json(text)
                except ValidationError as error:
                    is_last = not text.endswith("\n") and len(text) < MAX_LINE
                    if has_lines and is_last and error.errors()[0]["type"] == "json_invalid":
                        return  # A crash tore it, or it is being written.
                    raise CommandError(f"{path}, line {number}: {_fault(error)}") from None
                has_lines = True


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    if not first["loc"]:
        return "is not a JSON object; a trace has one on each line"
    member = first["loc"][0]
    return f"lacks `{member}`" if first["type"] == "missing" else f"`{member}`: {first['msg'].lower()}"
