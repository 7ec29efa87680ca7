"""Which prompt blocks one endpoint has been sent, when, and how much of them its cache is likely to hold.

It evicts as vLLM does: the least recently used prompt first, from its end to its start. So a block is
never known without those before it, and a match can be found by bisection. Blocks are given last first.
Sizes and offsets are in bytes of prompt.

Evicted prompts are remembered for a while. If the engine turns out to have them still, its cache is
larger than we thought.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from llmproxy.protocol.prompt import BLOCK_END

# Whatever size an engine reports, these keep its index under about 10 MB.
MAX_BLOCKS = 65_536
MAX_SEGMENTS = 8192


class Match(NamedTuple):
    """How much of a prompt an index knows."""

    block: int = 0  # The last block that it knows, or 0.
    cached: int = 0
    remembered: int = 0  # This includes what is cached.
    used_at: float = 0.0  # When that block was last used.


class _Segment:
    """The part of a prompt that no later prompt has used. All of it ages together."""

    __slots__ = ("blocks", "cached_end", "end", "is_parked", "parent", "start", "used_at")

    def __init__(self, blocks: Sequence[int], now: float) -> None:
        self.blocks = tuple(blocks)
        self.parent = 0  # The block before its first.
        self.start = 0
        self.end = self.cached_end = blocks[0] & BLOCK_END if blocks else 0
        self.used_at = now
        self.is_parked = False


class PrefixIndex:
    def __init__(self) -> None:
        self.size = 0  # Of what is cached.
        self._segment_of: dict[int, _Segment] = {}
        # Each is in order of last use, and every evicted segment is older than every cached one.
        self._cached: OrderedDict[_Segment, None] = OrderedDict()
        self._evicted: OrderedDict[_Segment, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._segment_of)

    @staticmethod
    def search(indexes: Iterable["PrefixIndex"], blocks: Sequence[int]) -> list[tuple[int, int]]:
        """For each index, the last of the prompt's blocks that it knows, and the bytes that are cached."""
        found = []
        known, beyond = 0, blocks[-1] if blocks else 0
        for index in indexes:
            segment_of = index._segment_of
            # Most know the same as the one before, the system prompt or nothing. Two look-ups tell.
            if beyond in segment_of or (known and known not in segment_of):
                position = bisect_left(blocks, True, key=segment_of.__contains__)
                known = blocks[position] if position < len(blocks) else 0
                beyond = blocks[position - 1] if position else 0
            found.append((known, index._cached_up_to(known) if known else 0))
        return found

    def match(self, blocks: Sequence[int]) -> Match:
        block = self._last_known(blocks)
        if not block:
            return Match()
        return Match(block, self._cached_up_to(block), block & BLOCK_END, self._segment_of[block].used_at)

    def is_cached(self, block: int) -> bool:
        return self._cached_up_to(block) == block & BLOCK_END

    def touch(self, blocks: Sequence[int], capacity: float, now: float, generated: int = 0) -> Match:
        """Makes the prompt the latest one, and gives its match from before.

        `generated` is the size of a reply, which takes room although we have no hashes of it.
        """
        before = self.match(blocks)
        block = before.block
        while older := self._segment_of.get(block):
            parent = older.parent
            self._cut_start(older, block)
            block = parent
        segment = _Segment(blocks, now)
        segment.end = segment.cached_end = segment.end + generated
        if segment.end:
            self._segment_of.update(dict.fromkeys(blocks, segment))
            self._cached[segment] = None
            self.size += segment.end
        self._evict(capacity)
        return before

    def add_reply(self, blocks: Sequence[int], size: int, capacity: float) -> None:
        """Makes room for a reply to a prompt that was touched a moment ago."""
        segment = self._segment_of.get(blocks[0]) if blocks else None
        if segment and segment.cached_end == segment.end:
            segment.end = segment.cached_end = segment.end + size
            self.size += size
            self._evict(capacity)

    def forget(self, blocks: Sequence[int]) -> None:
        """Drops these blocks, which are the end of a prompt, and all that follows them in their segments."""
        for block in blocks:
            if segment := self._segment_of.get(block):
                self._cut_end(segment, block)

    def resize(self, capacity: float) -> None:
        """A larger capacity takes back what was evicted last."""
        while self.size < capacity:
            oldest = next(iter(self._cached), None)
            if oldest is None or oldest.cached_end == oldest.end:
                if not self._evicted:
                    break
                oldest, _ = self._evicted.popitem()
                self._cached[oldest] = None
                self._cached.move_to_end(oldest, last=False)
            self.size += oldest.end - oldest.cached_end
            oldest.cached_end = oldest.end
        self._evict(capacity)

    def forget_evicted(self, used_before: float) -> None:
        while self._evicted and (oldest := next(iter(self._evicted))).used_at < used_before:
            self._drop(oldest)

    def clear(self) -> None:
        self._segment_of.clear()
        self._cached.clear()
        self._evicted.clear()
        self.size = 0

    def working_set(self, since: float) -> int:
        """The size of all that was used since then, cached or not, and is not parked."""
        size = 0
        for segment in chain(reversed(self._cached), reversed(self._evicted)):
            if segment.used_at < since:
                break
            if not segment.is_parked:
                size += segment.end - segment.start
        return size

    def in_working_set(self, block: int, since: float) -> int:
        """How much of the prompt up to this known block belongs to the working set."""
        recent = (
            end for segment, end in self._path(block) if segment.used_at >= since and not segment.is_parked
        )
        return next(recent, 0)

    def park(self, block: int) -> None:
        """Takes a conversation out of the working set, until it is next used."""
        if segment := self._segment_of.get(block):
            segment.is_parked = True

    def _last_known(self, blocks: Sequence[int]) -> int:
        position = bisect_left(blocks, True, key=self._segment_of.__contains__)
        return blocks[position] if position < len(blocks) else 0

    def _path(self, block: int) -> Iterator[tuple[_Segment, int]]:
        """The segments that make up a prompt, from its end, each with the offset up to which it counts."""
        while segment := self._segment_of.get(block):
            yield segment, block & BLOCK_END
            block = segment.parent

    def _cached_up_to(self, block: int) -> int:
        while segment := self._segment_of.get(block):
            if segment.cached_end > segment.start:
                return min(block & BLOCK_END, segment.cached_end)
            block = segment.parent
        return 0

    def _cut_start(self, segment: _Segment, block: int) -> None:
        """A later prompt takes over the segment up to this block."""
        if block == segment.blocks[0]:
            self._unlist(segment)  # Its reply goes too, since a next turn carries that in its prompt.
            return
        start = block & BLOCK_END
        self.size -= min(start, segment.cached_end) - segment.start
        segment.blocks = segment.blocks[: segment.blocks.index(block)]
        segment.parent = block
        segment.start = start
        segment.cached_end = max(segment.cached_end, start)

    def _cut_end(self, segment: _Segment, block: int) -> None:
        """Drops this block and those after it."""
        count = segment.blocks.index(block) + 1
        if count == len(segment.blocks):
            self._drop(segment)
            return
        for dropped in segment.blocks[:count]:
            self._disown(segment, dropped)
        segment.blocks = segment.blocks[count:]
        segment.end = segment.blocks[0] & BLOCK_END
        self.size -= max(segment.cached_end - segment.end, 0)
        segment.cached_end = min(segment.cached_end, segment.end)

    def _evict(self, capacity: float) -> None:
        while self.size > capacity:
            oldest = next(iter(self._cached))
            freed = min(self.size - int(capacity), oldest.cached_end - oldest.start)
            oldest.cached_end -= freed
            self.size -= freed
            if oldest.cached_end == oldest.start:
                del self._cached[oldest]
                self._evicted[oldest] = None
        while len(self._segment_of) > MAX_BLOCKS or len(self._cached) + len(self._evicted) > MAX_SEGMENTS:
            self._drop(next(iter(self._evicted or self._cached)))

    def _drop(self, segment: _Segment) -> None:
        self._unlist(segment)
        for block in segment.blocks:
            self._disown(segment, block)

    def _disown(self, segment: _Segment, block: int) -> None:
        # After a withdrawal has broken a prompt's chain, a later segment may have the block too.
        if self._segment_of.get(block) is segment:
            del self._segment_of[block]

    def _unlist(self, segment: _Segment) -> None:
        self.size -= segment.cached_end - segment.start
        self._cached.pop(segment, None)
        self._evicted.pop(segment, None)
