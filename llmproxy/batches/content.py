"""The content of files, stored as records of a fixed size, so that any line can be read by its offset."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import islice

from llmproxy.protocol.batch_calls import PIECE, Extent
from llmproxy.protocol.errors import Refused
from llmproxy.storage import Storage

SPACE = "batch-data"
_CHUNK = PIECE // 4
_NAMES_AT_ONCE = 128


def chunks(name: str, offset: int, data: bytes) -> dict[str, bytes]:
    """Gives the records for data that begins where a chunk does."""
    return {f"{name}:{(offset + at) // _CHUNK}": data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)}


class Appender:
    """An extent that grows. Its last chunk is written again until it is full."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(12)
        self._offset = 0
        self._tail = bytearray()
        self._saved = 0

    @property
    def extent(self) -> Extent:
        return Extent(self._name, self._offset + len(self._tail))

    @property
    def unsaved(self) -> int:
        return self.extent.size - self._saved

    def append(self, data: bytes) -> None:
        self._tail += data

    def records(self) -> dict[str, bytes]:
        return chunks(self._name, self._offset, bytes(self._tail)) if self.unsaved else {}

    def saved_up_to(self, size: int) -> None:
        start = size - size % _CHUNK
        del self._tail[: start - self._offset]
        self._offset, self._saved = start, size


class Content:
    """The extents of one key."""

    def __init__(self, storage: Storage, owner: str) -> None:
        self._storage = storage
        self._owner = owner

    async def read(self, extent: Extent, offset: int, size: int = PIECE) -> bytes:
        """Raises `Refused` if it has been deleted or has expired."""
        end = min(offset + size, extent.size)
        names = [f"{extent.name}:{number}" for number in range(offset // _CHUNK, -(-end // _CHUNK))]
        values = await self._storage.get(SPACE, self._owner, names)
        if None in values:
            raise Refused(404, "file_not_found", "The file's content is no longer stored.")
        return b"".join(filter(None, values))[offset % _CHUNK :][: end - offset]

    async def pieces(self, extents: Sequence[Extent]) -> AsyncIterator[bytes]:
        for extent in extents:
            for offset in range(0, extent.size, PIECE):
                yield await self.read(extent, offset)

    async def renew(self, extents: Sequence[Extent], keep: float) -> None:
        for names in _names(extents):
            await self._storage.put(SPACE, self._owner, {}, keep, names)

    async def delete(self, extents: Sequence[Extent]) -> None:
        for names in _names(extents):
            await self._storage.delete(SPACE, self._owner, names)


def _names(extents: Sequence[Extent]) -> Iterator[list[str]]:
    """Gives them in small lists, because others wait while the storage works on one."""
    names = (f"{name}:{number}" for name, size in extents for number in range(-(-size // _CHUNK)))
    while some := list(islice(names, _NAMES_AT_ONCE)):
        yield some
