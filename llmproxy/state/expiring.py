"""A bounded map whose entries end a fixed time after they were last written.

Its shape keeps a million entries from ever holding the loop: plain dicts of bytes, which the garbage
collector has nothing to follow in, split into shards that are each quick to resize and to sweep.
"""

import struct
from collections.abc import Iterator
from itertools import islice, takewhile

_STAMP = struct.Struct("d")
_SHARD_SIZE = 16_384
_SWEPT_AT_ONCE = 4096


class ExpiringMap:
    """Keys are digests, so their first bytes spread them evenly."""

    def __init__(self, capacity: int, ttl: float) -> None:
        self.ttl = ttl
        self._shards: list[dict[bytes, bytes]] = [{} for _ in range(min(-(-capacity // _SHARD_SIZE), 256))]
        self._next_swept = 0
        self.resize(capacity)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._shard_capacity = max(capacity // len(self._shards), 1)

    def _shard(self, key: bytes) -> dict[bytes, bytes]:
        return self._shards[(key[0] << 8 | key[1]) % len(self._shards)]

    def get(self, key: bytes, now: float) -> bytes | None:
        entry = self._shard(key).get(key)
        if entry is None or _STAMP.unpack_from(entry)[0] + self.ttl <= now:
            return None
        return entry[_STAMP.size :]

    def written(self, key: bytes) -> float:
        """When the entry was last put; minus infinity if there is none."""
        entry = self._shard(key).get(key)
        return _STAMP.unpack_from(entry)[0] if entry else float("-inf")

    def walk(self) -> Iterator[bytes]:
        """The keys, ended ones too. The map may change meanwhile."""
        for shard in self._shards:
            yield from list(shard)

    def put(self, key: bytes, value: bytes, now: float) -> None:
        shard = self._shard(key)
        shard.pop(key, None)  # so that a shard stays in order of age
        shard[key] = _STAMP.pack(now) + value
        if len(shard) > self._shard_capacity:
            # In batches: finding a dict's first entry walks over all that were deleted before it.
            for oldest in list(islice(shard, 1 + len(shard) // 64)):
                del shard[oldest]

    def discard(self, key: bytes) -> None:
        self._shard(key).pop(key, None)

    def sweep(self, now: float) -> None:
        """Clears some ended entries of one shard, and moves on to the next once that one has none."""
        shard, ended = self._shards[self._next_swept], now - self.ttl
        oldest = islice(shard, _SWEPT_AT_ONCE)
        keys = list(takewhile(lambda key: _STAMP.unpack_from(shard[key])[0] <= ended, oldest))
        for key in keys:
            del shard[key]
        if len(keys) < _SWEPT_AT_ONCE:
            self._next_swept = (self._next_swept + 1) % len(self._shards)
