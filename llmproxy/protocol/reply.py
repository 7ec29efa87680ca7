"""Reads a few facts from the two ends of a reply. The middle is never looked at.

The relay keeps the first and the last WINDOW bytes, so no result depends on how the network split them.
"""

import re
from typing import NamedTuple

from llmproxy.protocol.routes import Api

WINDOW = 2048
_MAX_OPENING_EVENT = 256 * 1024

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_DATA_LINE = re.compile(rb"(?:^|[\r\n])data:")
# Events that a server may send before the prefill is done.
_OPENING = re.compile(
    rb'"type":\s*"(?:response\.(?:created|in_progress|queued)|message_start|ping)"'
    rb'|"delta":\s*\{\s*(?:"role":\s*"assistant"[\s,]*+|"\w+":\s*(?:""|null)[\s,]*+)*+\}'
)
_FINISH = re.compile(rb'"finish_reason":\s*"')
_ABORT = re.compile(rb'"finish_reason":\s*"abort"')
# vLLM has sent a stream's 200 by the time it fails, so it reports the error as an event.
_ERROR_EVENT = re.compile(rb'(?:^|[\r\n])(?:data: ?\{\s*"error":|event: ?error)')
_ENGINE_FAULT = re.compile(_ERROR_EVENT.pattern + rb'[^\r\n]*"code":\s*5\d\d')
_LAST_EVENT = re.compile(rb'data: ?\[DONE\]|"type":\s*"(?:message_stop|error)"|"finish_reason":\s*"')
_RESPONSE_ID = re.compile(rb'"id":\s*"((?!msg_|rs_|fc_)[^"\\]{1,256})"')
_TOKEN_COUNT = re.compile(rb'"(prompt|completion|(?:in|out)put|cached|cache_\w+_input)_tokens":\s*(\d{1,12})')


class Usage(NamedTuple):
    prompt: int  # cached ones included
    output: int
    cached: int | None  # None when the engine does not say


class FirstTokenFinder:
    """Takes a stream's first pieces until the event with its first token is whole."""

    __slots__ = ("_unfinished", "aborted", "failed")

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self.aborted = False  # the engine ended the request instead
        self.failed = False  # it reported an error instead

    def found_in(self, piece: bytes) -> bool:
        buffer = self._unfinished
        searched = max(len(buffer) - 2, 0)
        buffer += piece
        while end := _EVENT_END.search(buffer, searched):
            event, searched = buffer[: end.start()], 0
            del buffer[: end.end()]
            if _DATA_LINE.search(event) and (not _OPENING.search(event) or _FINISH.search(event)):
                self.aborted, self.failed = was_aborted(event), _ERROR_EVENT.search(event) is not None
                return True
        return len(buffer) > _MAX_OPENING_EVENT


def was_aborted(piece: bytes | bytearray) -> bool:
    """vLLM ends its requests this way when it is told to stop."""
    return piece.find(b'"abort"') >= 0 and _ABORT.search(piece) is not None


def reports_fault(tail: bytes) -> bool:
    return tail.find(b'"error"') >= 0 and _ENGINE_FAULT.search(tail) is not None


def at_event_boundary(tail: bytes) -> bool:
    return not tail or tail.endswith((b"\n\n", b"\n\r\n", b"\r\r"))


def ends_with_done(tail: bytes) -> bool:
    return tail.rstrip().endswith((b"\ndata: [DONE]", b"\ndata:[DONE]"))


def has_last_event(tail: bytes, api: Api) -> bool:
    """For a stream whose end HTTP does not mark: whether its own last event came."""
    if api is Api.RESPONSES:
        # That event repeats the whole response, so its start, which names it, may be outside the window.
        named = re.search(rb'"response\.(?:completed|incomplete|failed)"|"usage":\s*\{', tail)
        return at_event_boundary(tail) and named is not None
    return api is Api.AUDIO or _LAST_EVENT.search(tail) is not None


def response_id(head: bytes) -> str:
    """The id of a Responses reply: the first that is not an output item's."""
    found = _RESPONSE_ID.search(head)
    return found[1].decode("latin-1") if found else ""


def _token_counts(text: bytes) -> dict[bytes, bytes]:
    """Of two with one name the first counts: the later belongs to something else."""
    return dict(reversed(_TOKEN_COUNT.findall(text)))


def read_usage(head: bytes, tail: bytes, api: Api) -> Usage | None:
    # Inside a JSON string the quotes would be escaped, so generated text cannot pass for this key.
    start = tail.rfind(b'"usage"')
    if start < 0:
        return None
    counts = _token_counts(tail[start:])
    output = counts.get(b"completion") or counts.get(b"output") or 0
    if prompt := counts.get(b"prompt"):
        cached = counts.get(b"cached")
        return Usage(int(prompt), int(output), int(cached) if cached else None)
    if api is Api.MESSAGES and b"input" not in counts:
        counts = _token_counts(head.partition(b'"usage"')[2])  # a stream may give it in `message_start` only
    if b"input" not in counts:
        return None
    total, cached = int(counts[b"input"]), counts.get(b"cached") or counts.get(b"cache_read_input")
    if api is Api.MESSAGES:
        # Anthropic's `input_tokens` leaves out what was read from or written to the cache.
        total += int(cached or 0) + int(counts.get(b"cache_creation_input", 0))
    return Usage(total, int(output), int(cached) if cached else None)
