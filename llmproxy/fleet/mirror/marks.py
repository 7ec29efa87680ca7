"""The engine's blocks that we watch, and where each of them is.

An engine evicts a prompt from its end to its start. So if a block is cached, all before it are too, and
watching one block in several is enough. Other clients' blocks are not watched at all.
"""

from collections import deque
from itertools import islice

from msgspec import Struct

from llmproxy.protocol.kv_events import Removed, Stored

MAX_MARKS = 65_536
# Evicted blocks are watched for a while longer, since another client may store them again.
_MAX_EVICTED = 2048
# Marks are at most this many blocks apart, and at most this share of their depth.
_LONGEST_STRIDE = 16
_STRIDES_IN_DEPTH = 12


class Mark(Struct, gc=False, eq=False):
    """Marks form no cycles, and a garbage collection that visited a fleet's would stall the loop."""

    key: int
    depth: int  # The tokens from the start of the prompt to the end of this block.
    parent: "Mark | None"  # The mark before it.
    # An engine can hold several copies of one block, and removes each on its own.
    on_gpu: int = 1
    offloaded: int = 0

    @property
    def is_cached(self) -> bool:
        return bool(self.on_gpu or self.offloaded)

    def last_on_gpu(self) -> "Mark | None":
        mark: Mark | None = self
        while mark and not mark.on_gpu:
            mark = mark.parent
        return mark

    def last_cached(self) -> "Mark | None":
        mark: Mark | None = self
        while mark and not (mark.on_gpu or mark.offloaded):
            mark = mark.parent
        return mark


def stride_at(position: int) -> int:
    """How many blocks lie between marks, after this many blocks of a prompt.

    It is a power of two, so that marks fall on the ends of the larger blocks that offload tiers report.
    """
    return min(1 << max((position // _STRIDES_IN_DEPTH).bit_length() - 1, 0), _LONGEST_STRIDE)


class Marks:
    def __init__(self) -> None:
        self._by_key: dict[int, Mark] = {}  # The oldest comes first.
        self._evicted: deque[Mark] = deque()
        self.get = self._by_key.get

    def __len__(self) -> int:
        return len(self._by_key)

    def add(self, key: int, depth: int, parent: Mark | None) -> Mark:
        if len(self._by_key) >= MAX_MARKS:
            for oldest in list(islice(self._by_key.values(), MAX_MARKS // 64)):
                self.discard(oldest)
        mark = self._by_key[key] = Mark(key, depth, parent)
        return mark

    def discard(self, mark: Mark) -> None:
        """A block that is no longer watched counts as evicted."""
        mark.on_gpu = mark.offloaded = 0
        if self.get(mark.key) is mark:
            del self._by_key[mark.key]

    def count_stored(self, event: Stored) -> None:
        marks = list(filter(None, map(self.get, event.keys)))
        # A client can ask vLLM to report reused blocks too. They look like stores, but are no new copies.
        is_report = event.parent is None and len(marks) > 1 and marks[0].on_gpu > 0
        for mark in marks:
            if event.tier:
                mark.offloaded += 1
            else:
                mark.on_gpu = max(mark.on_gpu, 1) if is_report else mark.on_gpu + 1

    def count_removed(self, event: Removed) -> None:
        for mark in filter(None, map(self.get, event.keys)):
            if event.tier:
                mark.offloaded = max(mark.offloaded - 1, 0)
            else:
                mark.on_gpu = max(mark.on_gpu - 1, 0)
            if not mark.is_cached:
                self._evicted.append(mark)
        while len(self._evicted) > _MAX_EVICTED:
            if not (oldest := self._evicted.popleft()).is_cached:
                self.discard(oldest)
