"""Which prompt blocks one endpoint is likely to have in its KV cache."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import count, pairwise

from llmproxy.protocol.prompt import BLOCK_END

# Whatever size an engine reports, its index stays under about 10 MB.
MAX_BLOCKS = 65_536


class PrefixIndex:
    """Evicts as vLLM does: the least recently used prompt first, from its end to its start.

    So a block is never held without those before it, and a match can be found by bisection.
    Blocks are given last first, the order in which both touching and searching want them.
    """

    __slots__ = ("_anonymous", "_sizes", "size")

    def __init__(self) -> None:
        self._sizes: OrderedDict[int, int] = OrderedDict()
        self._anonymous = count(-1, -1)  # hashes are never negative or 0
        self.size = 0  # in bytes of prompt

    def __len__(self) -> int:
        return len(self._sizes)

    @staticmethod
    def search(indexes: Iterable["PrefixIndex"], blocks: Sequence[int]) -> list[int]:
        """For each index, the last of the prompt's blocks that it holds, or 0."""
        found = []
        held, beyond = 0, blocks[-1] if blocks else 0
        for index in indexes:
            sizes = index._sizes
            # Most hold the same as the one before, the system prompt or nothing: two look-ups tell.
            if beyond in sizes or (held and held not in sizes):
                position = bisect_left(blocks, True, key=sizes.__contains__)
                held = blocks[position] if position < len(blocks) else 0
                beyond = blocks[position - 1] if position else 0
            found.append(held)
        return found

    def match(self, blocks: Sequence[int]) -> int:
        """How many bytes at the prompt's start are held."""
        return self.search((self,), blocks)[0] & BLOCK_END

    def touch(self, blocks: Sequence[int], capacity: float) -> int:
        """Gives the last of the prompt's blocks that was held before, or 0."""
        sizes, deepest = self._sizes, 0
        for block, before in pairwise((*blocks, 0)):
            if block in sizes:
                sizes.move_to_end(block)
                deepest = deepest or block
            else:
                sizes[block] = size = (block - before) & BLOCK_END
                self.size += size
        if self.size > capacity or len(sizes) > MAX_BLOCKS:
            self._evict(capacity)
        return deepest

    def forget(self, blocks: Sequence[int], keep: int) -> None:
        """Drops the prompt's blocks past its first `keep` bytes."""
        for block in blocks:
            if block & BLOCK_END > keep:
                self.size -= self._sizes.pop(block, 0)

    def displace(self, size: int, capacity: float) -> None:
        """Makes room for content that we have no hashes of, such as generated tokens."""
        self._sizes[next(self._anonymous)] = size
        self.size += size
        self._evict(capacity)

    def _evict(self, capacity: float) -> None:
        sizes = self._sizes
        size, room = self.size, int(capacity)
        while sizes and (size > room or len(sizes) > MAX_BLOCKS):
            size -= sizes.popitem(False)[1]
        self.size = size

    def clear(self) -> None:
        self._sizes.clear()
        self.size = 0
