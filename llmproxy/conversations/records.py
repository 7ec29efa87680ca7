"""The records that conversations are made of.

A *segment* is a run of items. It is named by the digest of the whole conversation up to its end, and it
names the segment before it. So an item is kept once, however many responses build on it, and whether a
client names its history or sends it again. A *response* names its last segment.

Storing a response renews all of its segments. No segment is therefore older than a response that needs it,
and records can expire or be evicted in the order of their age.
"""

from hashlib import blake2b
from typing import Any, NamedTuple, Self

import orjson

SPACE = "responses"


# Records of one moment are evicted in the order of their names, so a response's name sorts first.
def response_name(response_id: str) -> str:
    return "a" + _digest(response_id)


def item_name(item_id: str) -> str:
    return "i" + _digest(item_id)


def segment_name(digest: str) -> str:
    return "s" + digest


def users_name(segment: str) -> str:
    """This record lists the responses and the segments that name the segment."""
    return "u" + segment


class Response(NamedTuple):
    segment: str  # It is empty if the conversation has no items.
    input_size: int
    model: str
    body: bytes

    def encode(self) -> bytes:
        return _encode(self)

    @classmethod
    def decode(cls, value: bytes) -> Self:
        return cls(*_decode(value))


class Segment(NamedTuple):
    # The segment before it comes last. The others are there so that many can be fetched at once.
    before: list[str]
    spans: dict[str, list[int]]  # The start and the end of each item whose record leads here, by its name.
    items: bytes

    @property
    def parent(self) -> str:
        return self.before[-1] if self.before else ""

    def encode(self) -> bytes:
        return _encode(self)

    @classmethod
    def decode(cls, value: bytes) -> Self:
        return cls(*_decode(value))


def _encode(record: tuple[Any, ...]) -> bytes:
    """A record is a line of JSON, and then bytes that the dispatcher never parses."""
    return b"%b\n%b" % (orjson.dumps(record[:-1]), record[-1])


def _decode(value: bytes) -> list[Any]:
    head, _, rest = value.partition(b"\n")
    return [*orjson.loads(head), rest]


def _digest(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
