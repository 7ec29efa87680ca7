"""Tells, without parsing it, whether JSON has too many values to be parsed in bounded memory.

A parsed value takes 50 to 80 bytes, though it may be written in two.
"""

from collections.abc import Iterator

MAX_VALUES = 4_000_000
# An object or an array takes the memory of about this many plain values.
CONTAINER_VALUES = 3
_SLICE = 2**20
_NOT_COUNTED = bytes(byte for byte in range(256) if byte not in b"{[,:")


def has_too_many_values(text: bytes) -> bool:
    if len(text) * CONTAINER_VALUES <= MAX_VALUES or _count_values(text) <= MAX_VALUES:
        return False
    values = 0
    for structure in _outside_strings(text):
        values += _count_values(structure)
        if values > MAX_VALUES:
            return True
    return False


def _count_values(text: bytes) -> int:
    """A member's name counts as a value. Punctuation within strings makes the count too high."""
    marks = text.translate(None, _NOT_COUNTED)  # One pass over a long text is quicker than four.
    containers = marks.count(b"{") + marks.count(b"[")
    return len(marks) - containers + containers * CONTAINER_VALUES


def _outside_strings(text: bytes) -> Iterator[bytes]:
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes = 0
    for start in range(0, len(unescaped), _SLICE):
        parts = unescaped[start : start + _SLICE].split(b'"')
        yield b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
