"""KV memory in blocks, which doubles as the prefix cache."""

from collections import OrderedDict

import xxhash


def chain_hashes(data: bytes, block_bytes: int, parent: int) -> list[int]:
    """Gives a hash for each whole block, which stands for everything up to the block's end."""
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
        return 1 - self.free / self._capacity

    @property
    def free(self) -> int:
        return self._capacity - self._reserved - len(self._holders)

    def acquire(self, hashes: list[int], total: int) -> int | None:
        """Takes the cached blocks that `hashes` begin with, and gives their number.

        Takes nothing and gives None unless there is room to go on to `total` blocks.
        """
        hits = 0
        shared = 0
        for block in hashes:
            if block in self._holders:
                shared += 1
            elif block not in self._idle:
                break
            hits += 1
        if total - shared > self.free:
            return None
        self._reserved += hits
        self.fill(hashes[:hits])
        return hits

    def reserve(self, count: int) -> None:
        """Takes `count` of the free blocks, evicting idle ones if it must."""
        self._reserved += count
        for _ in range(len(self._idle) - self.free):
            self._idle.popitem(last=False)

    def fill(self, hashes: list[int]) -> None:
        """Turns reserved blocks into computed ones, which other requests can share."""
        self._reserved -= len(hashes)
        for block in hashes:
            self._holders[block] = self._holders.get(block, 0) + 1
            self._idle.pop(block, None)

    def release(self, filled: list[int], total: int) -> None:
        self._reserved -= total - len(filled)
        # The last block goes first, so that eviction shortens a prefix and never cuts off its head.
        for block in reversed(filled):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
            else:
                self._idle[block] = None

    def clear_idle(self) -> None:
        self._idle.clear()
