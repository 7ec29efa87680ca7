"""Changes members of a request's body, and leaves every other byte as it was."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.multipart import find_field

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_EMPTY_OBJECT = re.compile(rb"[^{]*+\{\s*+\}")
_PUNCTUATION = re.compile(r"[ \t\r\n:,]*")


class _Member(NamedTuple):
    name: str
    start: int
    value_start: int
    end: int


def set_form_model(body: bytes, boundary: bytes, model: str) -> bytes:
    """`body` is a form in which `read_body` found a model."""
    place = find_field(body, boundary, b"model")
    assert place is not None
    return _replace(body, [(place, model.encode())])


def add_members(body: bytes, members: Mapping[str, object]) -> bytes:
    """Adds members at the end of a JSON object, without parsing it."""
    return _replace(body, [_addition(body, members)])


def edit_members(
    body: bytes, changes: Mapping[str, object], present: Collection[str] = (), absent: Collection[str] = ()
) -> bytes:
    """Sets or adds top-level members of a JSON object that `read_body` took. None removes a member.

    The body is not parsed if each change sets a member that is known to be `absent`, or a string that is
    known to be `present`.
    """
    added = {name: value for name, value in changes.items() if name in absent and value is not None}
    edits = [_addition(body, added)] if added else []
    for name, value in changes.items():
        if name in absent:
            continue
        if value is None or name not in present or not (place := _lone_string(body, name)):
            return _parse_and_edit(body, changes)
        edits.append((place, _dump(value).encode()))
    return _replace(body, sorted(edits, key=lambda edit: edit[0].start))


def value_of(body: bytes, name: str) -> slice:
    """Finds the value of a top-level member that exists."""
    try:
        *_, member = (each for each in _members(body.decode("latin-1")) if each.name == name)
    except RecursionError:
        raise too_deep() from None
    return slice(member.value_start, member.end)


def too_deep() -> Refused:
    return Refused(400, "invalid_json", "The request body is nested too deeply.")


def _addition(body: bytes, members: Mapping[str, object]) -> tuple[slice, bytes]:
    end = body.rindex(b"}")
    separator = "" if _EMPTY_OBJECT.match(body) else ","
    return slice(end, end), (separator + _dump(members)[1:-1]).encode()


def _lone_string(body: bytes, name: str) -> slice | None:
    """Finds the string of a top-level member that exists. If its name occurs only once, that is it."""
    matches = _spellings_of(name).finditer(body)
    first = next(matches, None)
    string = _STRING.match(body, first.end()) if first and not next(matches, None) else None
    return slice(*string.span()) if string else None


@lru_cache(16)
def _spellings_of(name: str) -> re.Pattern[bytes]:
    """JSON may write any letter of a name as an escape."""
    letters = "".join(rf"(?:{letter}|\\u(?i:{ord(letter):04x}))" for letter in name)
    return re.compile(rf'"{letters}"\s*+:\s*+'.encode())


def _replace(body: bytes, edits: list[tuple[slice, bytes]]) -> bytes:
    view, position, pieces = memoryview(body), 0, list[bytes | memoryview]()
    for place, value in edits:
        pieces += view[position : place.start], value
        position = place.stop
    return b"".join((*pieces, view[position:]))


def _parse_and_edit(body: bytes, changes: Mapping[str, object]) -> bytes:
    try:
        # With one character for each byte, the text can be cut anywhere and turned back unharmed.
        return _edit(body.decode("latin-1"), changes).encode("latin-1")
    except RecursionError:
        raise too_deep() from None


def _edit(text: str, changes: Mapping[str, object]) -> str:
    members = list(_members(text))
    # Of several members with one name the last counts, as it does for the back end.
    last = {member.name: member for member in members}
    position = members[0].start if members else text.index("{") + 1
    opening, kept = text[:position], list[str]()
    for member in members:
        separator = text[position : member.start] if kept else ""
        position = member.end
        if member.name in changes and changes[member.name] is None:
            continue
        if member.name in changes and member is last[member.name]:
            kept.append(separator + text[member.start : member.value_start] + _dump(changes[member.name]))
        else:
            kept.append(separator + text[member.start : member.end])
    for name, value in changes.items():
        if value is not None and name not in last:
            kept.append(f"{',' if kept else ''}{_dump(name)}:{_dump(value)}")
    return "".join((opening, *kept, text[position:]))


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _members(text: str) -> Iterator[_Member]:
    def skip_punctuation(position: int) -> int:
        run = _PUNCTUATION.match(text, position)
        assert run is not None
        return run.end()

    decode = json.JSONDecoder(parse_int=str).raw_decode
    start = skip_punctuation(text.index("{") + 1)
    while text[start] != "}":
        name, name_end = decode(text, start)
        value_start = skip_punctuation(name_end)
        _, end = decode(text, value_start)
        yield _Member(name, start, value_start, end)
        start = skip_punctuation(end)
