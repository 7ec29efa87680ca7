"""The contract that both homes of the records keep."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class StorageError(Exception):
    """The storage cannot be used now. A change may or may not have been made, but never in part.

    The message is for the operator, and may name a path.
    """


class Listed(NamedTuple):
    name: str
    size: int  # of the value, in bytes
    written: float  # When it was last put or renewed, in Unix time.


class Storage(Protocol):
    """Records of bytes that expire. Every method is atomic, and may raise StorageError.

    A record is found by its space, its owner and its name. A space is a feature's constant, such as
    "responses". An owner is a client key's name, or empty, so that no key can name another's records.
    """

    async def put(
        self, space: str, owner: str, values: Mapping[str, bytes], keep: float, renew: Sequence[str] = ()
    ) -> None:
        """Writes the values by name, to be kept for `keep` seconds. Then they survive this process.

        Those records in `renew` that exist count as written now too, and are kept as long.
        """

    async def get(self, space: str, owner: str, names: Sequence[str]) -> list[bytes | None]:
        """Gives the values in the order of the names, with None for each that is missing or has expired."""

    async def delete(self, space: str, owner: str, names: Sequence[str]) -> None: ...

    async def oldest(self, space: str, owner: str, limit: int, skip: int = 0) -> list[Listed]:
        """Lists an owner's records by the time of writing, and those of one moment by name."""

    async def sizes(self, space: str) -> dict[str, int]:
        """Gives the bytes of values that each owner has, at a cost that does not grow with the records.

        Expired records are deleted in batches, so after many have expired at once, this and `oldest` may
        count some of them for a while.
        """
