"""A bounded map whose entries expire a fixed time after they were last written.

A million entries must never hold up the event loop. So they are plain dicts of bytes, in which the garbage
collector has nothing to follow, and are split into shards that are each quick to resize and to sweep.
"""

import math
import struct
from collections.abc import Iterator
from itertools import islice, takewhile

# A stored entry is the moment of its writing, in this form, followed by its value.
_WRITTEN_AT = struct.Struct("d")
_SHARD_SIZE = 16_384
_MAX_SHARDS = 256
_SWEEP_BATCH = 4096
# A full shard evicts this share of its entries at once.
_EVICTED_SHARE = 1 / 64


class ExpiringMap:
    """Keys must be digests, because their first bytes choose the shard. Each shard is in order of age."""

    def __init__(self, capacity: int, ttl: float) -> None:
        self.ttl = ttl
        shard_count = min(math.ceil(capacity / _SHARD_SIZE), _MAX_SHARDS)
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(shard_count)]
        self._shard_to_sweep = 0
        self.resize(capacity)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def resize(self, capacity: int) -> None:
        """A map that is over its new capacity shrinks as it is written to."""
        self.capacity = capacity
        self._shard_capacity = max(capacity // len(self._shards), 1)

    def get(self, key: bytes, now: float) -> bytes | None:
        entry = self._shard(key).get(key)
        if entry is None or _written_at(entry) + self.ttl <= now:
            return None
        return entry[_WRITTEN_AT.size :]

    def written(self, key: bytes) -> float:
        """Gives the moment at which the entry was last put, or minus infinity if there is none."""
        entry = self._shard(key).get(key)
        return _written_at(entry) if entry else -math.inf

    def walk(self) -> Iterator[bytes]:
        """Yields the keys, including expired ones. The map may be changed meanwhile."""
        for shard in self._shards:
            yield from list(shard)

    def put(self, key: bytes, value: bytes, now: float) -> None:
        shard = self._shard(key)
        shard.pop(key, None)  # This moves the key to the end, which keeps the shard in order of age.
        shard[key] = _WRITTEN_AT.pack(now) + value
        if len(shard) > self._shard_capacity:
            # Eviction is batched, because finding a dict's first entry walks over all deleted ones before it.
            for oldest in list(islice(shard, 1 + int(len(shard) * _EVICTED_SHARE))):
                del shard[oldest]

    def discard(self, key: bytes) -> None:
        self._shard(key).pop(key, None)

    def sweep(self, now: float) -> None:
        """Deletes a batch of one shard's expired entries, and moves on to the next shard if that was all."""
        shard = self._shards[self._shard_to_sweep]
        cutoff = now - self.ttl
        expired = list(takewhile(lambda key: _written_at(shard[key]) <= cutoff, islice(shard, _SWEEP_BATCH)))
        for key in expired:
            del shard[key]
        if len(expired) < _SWEEP_BATCH:
            self._shard_to_sweep = (self._shard_to_sweep + 1) % len(self._shards)

    def _shard(self, key: bytes) -> dict[bytes, bytes]:
        return self._shards[int.from_bytes(key[:2]) % len(self._shards)]


def _written_at(entry: bytes) -> float:
    moment: float = _WRITTEN_AT.unpack_from(entry)[0]
    return moment
