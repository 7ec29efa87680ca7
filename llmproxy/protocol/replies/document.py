"""Parses a JSON object that comes in pieces, in bounded memory and without ever holding the loop.

A reply can be tens of megabytes of embeddings or log probabilities, with its usage anywhere in it. So
past a certain size only an outline is kept, which has every member that a reader looks at.
"""

import re

import orjson

from llmproxy.protocol.replies.facts import Json

PARSED_WHOLE = 256 * 1024

_MAX_OUTLINE = 256 * 1024
_MAX_STRING = 2048
_LONG_STRING = b"(long text)"
# The objects and arrays under these keys stay in an outline. All others become null.
_KEPT = frozenset(
    b"billed_units choices content_block delta error input_tokens_details message meta "
    b"prompt_tokens_details response usage".split()
)
_OPENING = tuple(b"[{")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_STRING_BODY = rb'(?:[^"\\]++|\\.)*+'
_IN_STRING = re.compile(_STRING_BODY, re.DOTALL)
_WHILE_KEEPING = re.compile(rb'[^"\[{]*+')
_FLAT = rb'[^"\[\]{}]++|"%b"' % _STRING_BODY
# It passes over values that are nested two deep by itself, which spares the loop below most brackets.
_WHILE_SKIPPING = re.compile(
    rb"(?:%b|[\[{](?:%b|[\[{](?:%b)*+[\]}])*+[\]}])*+" % (_FLAT, _FLAT, _FLAT), re.DOTALL
)


class Document:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._outline: _Outline | None = None

    def feed(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > PARSED_WHOLE:
            self._outline = self._outline or _Outline()
            self._outline.feed(b"".join(self._pieces))
            self._pieces.clear()

    def value(self) -> Json | None:
        """None unless all that was fed is one JSON object."""
        return parse_object(self._outline.text if self._outline else b"".join(self._pieces))


def parse_object(text: bytes | bytearray) -> Json | None:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return None
    return value if type(value) is dict else None


class _Outline:
    """Copies a JSON text without its long strings and without the containers that nobody reads."""

    def __init__(self) -> None:
        self.text = bytearray()
        self._skipped_depth = 0  # How many brackets are open inside a container that is left out.
        self._string: bytearray | None = None  # The start of the string that is open, if one is.
        self._last_string = b""
        self._escape = b""  # A backslash that ended the last piece.

    def feed(self, piece: bytes) -> None:
        data, self._escape = self._escape + piece, b""
        position = 0
        may_skip_rest = b"\\" not in data
        # An outline that outgrows its bound stays unfinished, and so yields no facts.
        while position < len(data) and len(self.text) < _MAX_OUTLINE:
            if self._string is not None:
                position = self._read_string(self._string, data, position)
            elif self._skipped_depth:
                if may_skip_rest and self._skip_all(data[position:]):
                    return
                may_skip_rest = False
                position = self._skip(data, position)
            else:
                position = self._keep(data, position)

    def _read_string(self, string: bytearray, data: bytes, start: int) -> int:
        end = _end_of(_IN_STRING, data, start)
        string += data[start : min(end, start + _MAX_STRING + 1 - len(string))]
        mark = data[end : end + 1]
        if mark == b'"':
            self._string = None
            if not self._skipped_depth:
                self._last_string = bytes(string) if len(string) <= _MAX_STRING else _LONG_STRING
                self.text += b'"%b"' % self._last_string
        else:
            self._escape = mark
        return end + 1

    def _skip_all(self, data: bytes) -> bool:
        """Passes over a piece with no escapes, unless the container that is left out ends in it.

        Most pieces of embeddings are like that, and this is several times as quick as a pattern.
        """
        parts = data.translate(None, _NOT_STRUCTURE).split(b'"')
        depth = self._skipped_depth
        for mark in b"".join(parts[::2]):
            depth += 1 if mark in _OPENING else -1
            if not depth:
                return False
        self._skipped_depth = depth
        self._string = None if len(parts) % 2 else bytearray()
        return True

    def _skip(self, data: bytes, start: int) -> int:
        end = _end_of(_WHILE_SKIPPING, data, start)
        mark = data[end : end + 1]
        if mark == b'"':
            self._string = bytearray()
        elif mark:
            self._skipped_depth += 1 if mark in b"[{" else -1
        return end + 1

    def _keep(self, data: bytes, start: int) -> int:
        end = _end_of(_WHILE_KEEPING, data, start)
        self.text += data[start:end].translate(None, b" \t\r\n")
        mark = data[end : end + 1]
        if mark == b'"':
            self._string = bytearray()
        elif mark and self._is_left_out():
            self.text += b"null"
            self._skipped_depth = 1
        else:
            self.text += mark
        return end + 1

    def _is_left_out(self) -> bool:
        """Says so of the container that opens here."""
        if self.text.endswith(b":"):
            return self._last_string not in _KEPT
        # Hundreds of choices would fill the outline before the usage that follows them.
        return len(self.text) > _MAX_OUTLINE // 2


def _end_of(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    assert match is not None, "each pattern matches the empty string"
    return match.end()
