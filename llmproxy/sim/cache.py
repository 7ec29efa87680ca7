"""KV memory in blocks, which doubles as the prefix cache."""

from collections import OrderedDict

import xxhash


def chain_hashes(data: bytes, block_bytes: int, parent: int) -> list[int]:
    """One hash for each whole block, which stands for everything up to the block's end."""
    digest = xxhash.xxh3_64_intdigest
    ends = range(block_bytes, len(data) + 1, block_bytes)
    return [parent := digest(data[end - block_bytes : end], parent) for end in ends]


class BlockCache:
    """A block is *reserved* for tokens yet to be computed, *held* by running requests, or *idle*.

    Only idle blocks are evicted, the least recently used first.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reserved = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def usage(self) -> float:
        """As in vLLM, idle blocks count as free."""
        return (self._reserved + len(self._holders)) / self._capacity

    def acquire(self, hashes: list[int], total: int) -> int | None:
        """Takes `total` blocks. Gives how many of the leading `hashes` were cached, or None if no room."""
        hits = revived = 0
        for block in hashes:
            if block in self._idle:
                revived += 1
            elif block not in self._holders:
                break
            hits += 1
        if self._reserved + len(self._holders) + revived + total - hits > self._capacity:
            return None
        self._reserved += total
        self.fill(hashes[:hits])
        for _ in range(self._reserved + len(self._holders) + len(self._idle) - self._capacity):
            self._idle.popitem(last=False)
        return hits

    def fill(self, hashes: list[int]) -> None:
        """Turns reserved blocks into computed ones, which other requests can share."""
        self._reserved -= len(hashes)
        for block in hashes:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)

    def release(self, filled: list[int], total: int) -> None:
        self._reserved -= total - len(filled)
        # Last block first, so that eviction shortens a prefix and never cuts off its head.
        for block in reversed(filled):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
            else:
                self._idle[block] = None

    def forget(self) -> None:
        self._idle.clear()
