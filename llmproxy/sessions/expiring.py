"""A bounded map whose entries expire a fixed time after they were last written.

A million entries must never hold up the event loop. So they are plain dicts of bytes, in which the garbage
collector has nothing to follow, and are split into shards that are each quick to resize and to sweep.

Each entry has an owner, and no owner can push out the entries of one that has less than an equal share.
"""

import math
import struct
from collections.abc import Iterator
from itertools import islice, takewhile

# A stored entry is the moment of its writing and the number of its owner, followed by its value.
_HEADER = struct.Struct("=dI")
_OWNER_MASK = 2**32 - 1
_SHARD_SIZE = 16_384
_MAX_SHARDS = 256
_SWEEP_BATCH = 4096
# A full shard evicts this share of its entries at once.
_EVICTED_SHARE = 1 / 64


class _Shard:
    def __init__(self) -> None:
        self.entries: dict[bytes, bytes] = {}  # They are in order of age.
        self._counts: dict[int, int] = {}  # How many entries each owner has.

    def put(self, key: bytes, value: bytes, now: float, owner: int | None) -> None:
        earlier_owner = self.remove(key)  # This moves the key to the end.
        if owner is None:
            owner = earlier_owner
        self.entries[key] = _HEADER.pack(now, owner) + value
        self._counts[owner] = self._counts.get(owner, 0) + 1

    def remove(self, key: bytes) -> int:
        """Gives the entry's owner, or 0 if there was no entry."""
        if (entry := self.entries.pop(key, None)) is None:
            return 0
        owner: int = _HEADER.unpack_from(entry)[1]
        self._counts[owner] -= 1
        if not self._counts[owner]:
            del self._counts[owner]
        return owner

    def evict(self, capacity: int) -> None:
        """Removes the oldest entries of the owners that have more than an equal share of `capacity`.

        It takes a batch, because finding a dict's first entry walks over all deleted ones before it.
        """
        batch = 1 + int(len(self.entries) * _EVICTED_SHARE)
        share = max(capacity + 1 - batch, 0) // len(self._counts)
        excess = {owner: count - share for owner, count in self._counts.items()}
        evicted = []
        for key, entry in self.entries.items():
            owner = _HEADER.unpack_from(entry)[1]
            if excess[owner] > 0:
                excess[owner] -= 1
                evicted.append(key)
                if len(evicted) == batch:
                    break
        for key in evicted:
            self.remove(key)


class ExpiringMap:
    """A map of bytes to bytes. Keys must be digests, because their first bytes choose the shard."""

    def __init__(self, capacity: int, ttl: float) -> None:
        self.ttl = ttl
        shard_count = min(math.ceil(capacity / _SHARD_SIZE), _MAX_SHARDS)
        self._shards = [_Shard() for _ in range(shard_count)]
        self._shard_to_sweep = 0
        self.resize(capacity)

    def __len__(self) -> int:
        return sum(len(shard.entries) for shard in self._shards)

    def resize(self, capacity: int) -> None:
        """A map that is over its new capacity shrinks as it is written to."""
        self.capacity = capacity
        self._shard_capacity = max(capacity // len(self._shards), 1)

    def get(self, key: bytes, now: float) -> bytes | None:
        entry = self._shard(key).entries.get(key)
        if entry is None or _written_at(entry) + self.ttl <= now:
            return None
        return entry[_HEADER.size :]

    def written(self, key: bytes) -> float:
        """Gives the moment at which the entry was last put, or minus infinity if there is none."""
        entry = self._shard(key).entries.get(key)
        return _written_at(entry) if entry else -math.inf

    def walk(self) -> Iterator[bytes]:
        """Yields the keys, including expired ones. The map may be changed meanwhile."""
        for shard in self._shards:
            yield from list(shard.entries)

    def put(self, key: bytes, value: bytes, now: float, owner: str = "") -> None:
        """Without `owner` an entry keeps the one that it had. All entries that have none share one."""
        shard = self._shard(key)
        shard.put(key, value, now, hash(owner) & _OWNER_MASK if owner else None)
        if len(shard.entries) > self._shard_capacity:
            shard.evict(self._shard_capacity)

    def discard(self, key: bytes) -> None:
        self._shard(key).remove(key)

    def sweep(self, now: float) -> None:
        """Deletes a batch of one shard's expired entries, and moves on to the next shard if that was all."""
        shard = self._shards[self._shard_to_sweep]
        cutoff = now - self.ttl
        oldest = islice(shard.entries, _SWEEP_BATCH)
        expired = list(takewhile(lambda key: _written_at(shard.entries[key]) <= cutoff, oldest))
        for key in expired:
            shard.remove(key)
        if len(expired) < _SWEEP_BATCH:
            self._shard_to_sweep = (self._shard_to_sweep + 1) % len(self._shards)

    def _shard(self, key: bytes) -> _Shard:
        return self._shards[(key[0] << 8 | key[1]) % len(self._shards)]


def _written_at(entry: bytes) -> float:
    moment: float = _HEADER.unpack_from(entry)[0]
    return moment
