"""Changes members of a request's body, and leaves every other byte as it was."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.multipart import boundary_of, find_field

_MODEL_KEY = rb'"(?:m|\\u006[dD])(?:o|\\u006[fF])(?:d|\\u0064)(?:e|\\u0065)(?:l|\\u006[cC])"'
_MODEL_MEMBER = re.compile(_MODEL_KEY + rb'\s*:\s*("(?:[^"\\]++|\\.)*+")')
_PUNCTUATION = re.compile(r"[ \t\r\n:,]*")
_UTF_8 = ("utf-8", "utf-8-sig")


class _Member(NamedTuple):
    name: str
    start: int
    value_start: int
    end: int


def rewrite_model(body: bytes, content_type: str, model: str) -> bytes:
    """`body` is one in which `read_body` found a model."""
    if boundary := boundary_of(content_type):
        place = find_field(body, boundary, b"model")
        assert place is not None
        return _replace(body, place, model.encode())
    if json.detect_encoding(body) in _UTF_8:
        matches = _MODEL_MEMBER.finditer(body)
        first = next(matches, None)
        # The top-level member exists, so a lone match is it, and the body need not be parsed again.
        if first and not next(matches, None):
            return _replace(body, slice(*first.span(1)), json.dumps(model).encode())
    return edit_members(body, {"model": model})


def edit_members(body: bytes, changes: Mapping[str, object]) -> bytes:
    """Sets or adds top-level members of a JSON object that `read_body` took. None removes a member."""
    encoding = json.detect_encoding(body)
    if encoding in _UTF_8:
        # With one character for each byte, the text can be cut anywhere and turned back unharmed.
        codec = "latin-1"
    elif encoding in ("utf-16", "utf-32"):
        # Unless it is named, Python would write the machine's byte order.
        codec = encoding + ("-le" if body.startswith(codecs.BOM_LE) else "-be")
    else:
        codec = encoding
    try:
        return _edit(body.decode(codec, "surrogatepass"), changes).encode(codec, "surrogatepass")
    except RecursionError:
        raise Refused(400, "invalid_json", "The request body is nested too deeply.") from None


def _replace(body: bytes, place: slice, value: bytes) -> bytes:
    view = memoryview(body)
    return b"".join((view[: place.start], value, view[place.stop :]))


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
