"""The offload tier: a second prefix cache in the host's memory."""

from collections import OrderedDict


class OffloadCache:
    """Keeps copies of blocks, whether or not the GPU still has them, and evicts the least recently used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, hashes: list[int]) -> int:
        """Gives how many of the leading blocks are here."""
        for hits, block in enumerate(hashes):
            if block not in self._blocks:
                return hits
        return len(hashes)

    def store(self, hashes: list[int]) -> tuple[list[int], list[int]]:
        """Gives the blocks that are new here, and those that made room for them."""
        hashes = hashes[: self._capacity]
        added = [block for block in hashes if block not in self._blocks]
        # The last block goes in first, so that eviction shortens a prefix and never cuts off its head.
        for block in reversed(hashes):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        excess = len(self._blocks) - self._capacity
        return added, [self._blocks.popitem(last=False)[0] for _ in range(excess)]
