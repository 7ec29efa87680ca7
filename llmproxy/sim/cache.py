"""KV memory in blocks, which doubles as the prefix cache."""

from collections import OrderedDict
from dataclasses import dataclass

import xxhash


def chain_hashes(data: bytes, block_bytes: int, parent: int) -> list[int]:
    """Gives a hash for each whole block, which stands for everything up to the block's end."""
    digest = xxhash.xxh3_64_intdigest
    ends = range(block_bytes, len(data) + 1, block_bytes)
    return [parent := digest(data[end - block_bytes : end], parent) for end in ends]


@dataclass(eq=False, slots=True)
class Block:
    hash: int
    # The block holds other KV than its hash promises.
    garbled: bool
    holders: int = 1


class BlockCache:
    """A block is *reserved* for tokens yet to be computed, *held* by running requests, or *idle*.

    Only idle blocks are evicted, the least recently used first. As in vLLM, a block that is computed again
    while it is cached becomes a second copy, which is evicted by itself.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reserved = 0
        self._held = 0
        self._copies: dict[int, list[Block]] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()

    @property
    def usage(self) -> float:
        """As in vLLM, idle blocks count as free."""
        return 1 - self.free / self._capacity

    @property
    def free(self) -> int:
        return self._capacity - self._reserved - self._held

    def acquire(self, hashes: list[int], total: int) -> list[Block] | None:
        """Takes the cached blocks that `hashes` begin with.

        Takes nothing and gives None unless there is room to go on to `total` blocks.
        """
        hits = []
        for each in hashes:
            if each not in self._copies:
                break
            hits.append(self._copies[each][0])
        if total - sum(1 for block in hits if block.holders) > self.free:
            return None
        for block in hits:
            if not block.holders:
                del self._idle[block]
                self._held += 1
            block.holders += 1
        return hits

    def reserve(self, count: int) -> list[int]:
        """Takes `count` of the free blocks, and gives the hashes of the idle ones that this evicted."""
        self._reserved += count
        return [self._evict() for _ in range(len(self._idle) - self.free)]

    def fill(self, hashes: list[int], *, garbled: bool) -> list[Block]:
        """Turns reserved blocks into computed ones, which other requests can share."""
        self._reserved -= len(hashes)
        self._held += len(hashes)
        blocks = [Block(each, garbled) for each in hashes]
        for block in blocks:
            self._copies.setdefault(block.hash, []).append(block)
        return blocks

    def release(self, filled: list[Block], total: int) -> None:
        self._reserved -= total - len(filled)
        # The last block goes first, so that eviction shortens a prefix and never cuts off its head.
        for block in reversed(filled):
            block.holders -= 1
            if not block.holders:
                self._held -= 1
                self._idle[block] = None

    def clear(self) -> bool:
        """Forgets every block. As in vLLM, it does nothing and gives False while any is in use."""
        if self.free < self._capacity:
            return False
        self._idle.clear()
        self._copies.clear()
        return True

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        copies = self._copies[block.hash]
        copies.remove(block)
        if not copies:
            del self._copies[block.hash]
        return block.hash
