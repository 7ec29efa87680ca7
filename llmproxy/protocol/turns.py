"""The shapes of a conversation on the Responses API, when the gateway keeps it and the engines do not.

Items are kept as JSON with a comma after each, so that joining the parts of a history takes no parse.
"""

import json
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from llmproxy.protocol.body import MAX_NAME, asks_to_store, load_object, read_name
from llmproxy.protocol.coercion import is_true
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.rewrite import add_members, edit_members, value_of

MAX_REFERENCES = 4096
# Only this many items at the end of an input or an output get a place. It bounds the records of one turn.
MAX_PLACES = 1024
# These report on tools that the engine has run itself, and vLLM refuses them as input.
_NOT_REPLAYED = ("mcp_call", "mcp_list_tools", "web_search_call", "code_interpreter_call")


class Wishes(NamedTuple):
    """What a request asks of whoever keeps its conversation."""

    previous: str
    references: tuple[str, ...]  # The ids of items, each once.
    stores: bool
    is_background: bool


class History(NamedTuple):
    """All that a request names and does not contain."""

    items: bytes  # The input of the previous response, and then its output.
    input_size: int  # Where that output begins.
    model: str  # As the client named it.
    referenced: Mapping[str, bytes]  # Items by their ids.


class Place(NamedTuple):
    """Where an item is among others."""

    digest: str  # It covers the conversation from its first item up to and including this one.
    id: str
    start: int
    end: int


class Items(NamedTuple):
    data: bytes
    places: list[Place]

    @property
    def digest(self) -> str:
        return self.places[-1].digest if self.places else ""

    def after(self, size: int) -> "Items":
        """Gives the items that follow the first `size` bytes."""
        places = [each for each in self.places if each.start >= size]
        return Items(
            self.data[size:], [each._replace(start=each.start - size, end=each.end - size) for each in places]
        )


class Turn(NamedTuple):
    """A response that is to be kept."""

    id: str
    model: str
    input: Items  # It includes the history.
    output: Items
    response: bytes


def read_wishes(body: bytes) -> Wishes:
    fields = load_object(body)
    given = fields.get("input")
    items = given if type(given) is list else ()
    references = dict.fromkeys(read_name(item.get("id"), "id") for item in items if _is_reference(item))
    if len(references) > MAX_REFERENCES:
        raise Refused(400, "invalid_body", f"A request may refer to at most {MAX_REFERENCES} items.")
    return Wishes(
        read_name(fields.get("previous_response_id"), "previous_response_id"),
        tuple(references),
        asks_to_store(fields),
        is_true(fields.get("background")),
    )


def expand(body: bytes, history: History, largest: int) -> bytes:
    """Gives the request that says the same to an engine which remembers nothing."""
    fields = load_object(body)
    pieces = [history.items]
    for item in _input_of(fields):
        pieces.append(history.referenced[item.get("id") or ""] if _is_reference(item) else _piece(item))
    if sum(map(len, pieces)) > largest:
        raise too_long(largest)
    changes: Json = {"input": None, "previous_response_id": None}
    if history.model and not fields.get("model"):
        changes["model"] = history.model
    opening, _, closing = add_members(edit_members(body, changes), {"input": []}).rpartition(b"]")
    *most, last = [piece for piece in pieces if piece] or [b""]
    return b"".join((opening, *most, memoryview(last)[:-1], b"]", closing))  # The history is copied once.


def too_long(largest: int) -> Refused:
    message = f"With its history, the request is larger than {largest} bytes (limits.max_body)."
    return Refused(413, "body_too_large", message)


def read_input(body: bytes) -> Items:
    return _place(_input_of(load_object(body)), "")


def read_output(response: bytes, after: str) -> tuple[str, Items] | None:
    """Gives the id and the output of a response whose input has the digest `after`, if it can be kept."""
    fields = load_object(response)
    name, output = fields.get("id"), fields.get("output")
    if not (_is_id(name) and type(output) is list) or fields.get("status") in ("queued", "in_progress"):
        return None
    return str(name), _place(
        [each for each in output if as_object(each).get("type") not in _NOT_REPLAYED], after
    )


def with_ids(items: bytes) -> Iterator[tuple[Any, Place]]:
    """Parses the items at the start of a conversation."""
    parsed = load_object(b'{"items":[%b]}' % items[:-1])["items"]
    return zip(parsed, _places(parsed, list(map(_piece, parsed)), ""), strict=True)


def id_at(item: object, digest: str) -> str:
    """Makes up an id, which is the same whenever the item is seen at that point of that conversation."""
    return f"{'msg' if 'role' in as_object(item) else 'item'}_{digest}"


def response_in(event: bytes) -> bytes:
    """Takes an event that opens or closes a stream."""
    data = _data_of(event)
    return data[_place_of_response(data)]


def edit_response(response: bytes, changes: Mapping[str, object]) -> bytes:
    """Unlike `edit_members`, it raises `Refused` for what is no JSON object."""
    load_object(response)
    return edit_members(response, changes)


def as_stored(response: bytes, changes: Mapping[str, object]) -> bytes:
    """Also empties the lists of messages, which would repeat the whole history in every turn."""
    fields = load_object(response)
    emptied = dict.fromkeys(name for name in ("input_messages", "output_messages") if fields.get(name))
    response = edit_members(response, {**changes, **emptied})
    return add_members(response, emptied) if emptied else response


def edit_event(event: bytes, changes: Mapping[str, object]) -> bytes:
    """Changes members of the response in an event."""
    data = _data_of(event)
    place = _place_of_response(data)
    others = [line + b"\n" for line in event.splitlines() if line and not line.startswith(b"data:")]
    response = edit_members(data[place], changes)
    return b"".join((*others, b"data: ", data[: place.start], response, data[place.stop :], b"\n\n"))


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # vLLM also takes lone surrogates and deeper nesting.
        return json.dumps(value, separators=(",", ":")).encode()


def _data_of(event: bytes) -> bytes:
    return b" ".join(line[5:] for line in event.splitlines() if line.startswith(b"data:")).strip()


def _place_of_response(data: bytes) -> slice:
    if type(load_object(data).get("response")) is not dict:
        raise Refused(502, "upstream_malformed", "An event lacks its response.")
    return value_of(data, "response")


def _input_of(fields: Json) -> list[Any]:
    given = fields.get("input")
    if type(given) is str:
        return [{"role": "user", "content": given}]
    if given is None or type(given) is list:
        return given or []
    raise Refused(400, "invalid_body", "`input` must be a string or a list of items.")


def _is_reference(item: object) -> bool:
    """A reference may leave out its type."""
    fields = as_object(item)
    kind = fields.get("type")
    return kind == "item_reference" or (kind is None and "id" in fields and fields.keys() <= {"id", "type"})


def _is_id(value: object) -> bool:
    return type(value) is str and 0 < len(value) <= MAX_NAME


def _piece(item: object) -> bytes:
    return dump(item) + b","


def _place(items: list[Any], after: str) -> Items:
    pieces = list(map(_piece, items))
    return Items(b"".join(pieces), list(_places(items, pieces, after))[-MAX_PLACES:])


def _places(items: list[Any], pieces: list[bytes], digest: str) -> Iterator[Place]:
    start = 0
    for item, piece in zip(items, pieces, strict=True):
        digest = blake2b(digest.encode() + piece, digest_size=16).hexdigest()
        given = as_object(item).get("id")
        yield Place(digest, str(given) if _is_id(given) else id_at(item, digest), start, start + len(piece))
        start += len(piece)
