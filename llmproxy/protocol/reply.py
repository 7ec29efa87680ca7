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
_LAST_EVENT = re.compile(rb'data: ?\[DONE\]|"type":\s*"(?:message_stop|error)"|"finish_reason":\s*"')
_RESPONSE_ID = re.compile(rb'"id":\s*"((?!msg_|rs_|fc_)[^"\\]{1,256})"')
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens":\s*(\d{1,12})')
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens":\s*(\d{1,12})')
_CACHED_TOKENS = re.compile(rb'"(?:cached|cache_read_input)_tokens":\s*(\d{1,12})')
_CACHE_WRITES = re.compile(rb'"cache_creation_input_tokens":\s*(\d{1,12})')


class Usage(NamedTuple):
    prompt: int  # cached ones included
    output: int
    cached: int | None  # None when the engine does not say


class FirstTokenFinder:
    """Takes a stream's first pieces until the event with its first token is whole."""

    __slots__ = ("_unfinished", "aborted")

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self.aborted = False  # the engine ended the request instead

    def found_in(self, piece: bytes) -> bool:
        buffer = self._unfinished
        searched = max(len(buffer) - 2, 0)
        buffer += piece
        while end := _EVENT_END.search(buffer, searched):
            event, searched = buffer[: end.start()], 0
            del buffer[: end.end()]
            if _DATA_LINE.search(event) and (not _OPENING.search(event) or _FINISH.search(event)):
                self.aborted = was_aborted(event)
                return True
        return len(buffer) > _MAX_OPENING_EVENT


def was_aborted(piece: bytes | bytearray) -> bool:
    """vLLM ends its requests this way when it is told to stop."""
    return b'"abort"' in piece and _ABORT.search(piece) is not None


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


def _count(pattern: re.Pattern[bytes], text: bytes) -> int | None:
    found = pattern.search(text)
    return int(found[1]) if found else None


def read_usage(head: bytes, tail: bytes, api: Api) -> Usage | None:
    # Inside a JSON string the quotes would be escaped, so generated text cannot pass for this key.
    start = tail.rfind(b'"usage"')
    if start < 0:
        return None
    usage = tail[start:]
    output = _count(_OUTPUT_TOKENS, usage) or 0
    if api is Api.MESSAGES and not _PROMPT_TOKENS.search(usage):
        usage = head.partition(b'"usage"')[2]  # a stream may give its input in `message_start` only
    prompt, cached = _count(_PROMPT_TOKENS, usage), _count(_CACHED_TOKENS, usage)
    if prompt is None:
        return None
    if api is Api.MESSAGES:
        # Anthropic's `input_tokens` leaves out what was read from or written to the cache.
        prompt += (cached or 0) + (_count(_CACHE_WRITES, usage) or 0)
    return Usage(prompt, output, cached)
