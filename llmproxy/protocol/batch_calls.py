"""What a relay asks the dispatcher about files and batch jobs. Content crosses in pieces."""

import re
from collections.abc import Sequence
from typing import NamedTuple

PIECE = 2**18
_PATH = re.compile(
    r"/v1/(files|batches|messages/batches)(?:/([\w-]{1,64})(?:/(content|cancel|results))?)?", re.A
)


class Address(NamedTuple):
    collection: str
    id: str
    action: str


class Extent(NamedTuple):
    """Bytes that are stored under one name. A file is a list of extents."""

    name: str
    size: int


class ApiCall(NamedTuple):
    """A client's request. The answer is JSON, or the extents of a file to send."""

    method: str
    address: Address
    query: str
    body: bytes  # It is JSON. Of an upload, it has the form's other fields.
    upload: Extent | None = None


class Write(NamedTuple):
    """A piece of an upload. Only the last may be shorter than `PIECE`."""

    so_far: Extent
    data: bytes
    announced: int  # The size of the whole, as far as it is known.


class Discard(NamedTuple):
    upload: Extent


class Read(NamedTuple):
    """The answer is up to `PIECE` bytes."""

    extent: Extent
    offset: int


BatchQuestion = ApiCall | Write | Discard | Read
BatchAnswer = bytes | Sequence[Extent]


def find_address(path: str) -> Address | None:
    found = _PATH.fullmatch(path)
    return Address(*found.groups("")) if found else None
