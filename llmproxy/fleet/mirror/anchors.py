"""Which of the engine's blocks each of our blocks of prompt bytes ends in. Ours are given last first."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence

from msgspec import Struct

from llmproxy.fleet.mirror.marks import Mark
from llmproxy.protocol.prompt import BLOCK_END

MAX_ANCHORS = 65_536
_SWEPT_AT_ONCE = 4096


class Anchor(Struct, gc=False, eq=False):
    size: int  # The bytes from the start of the prompt to the end of our block.
    tokens: float  # The same in tokens. Inside a prompt, it is interpolated.
    mark: Mark
    # Only the last block of a prompt has this: the engine's last block of the reply.
    reply: Mark | None = None


class Anchors:
    """A block is never known without those before it, so a match can be found by bisection."""

    def __init__(self) -> None:
        # The least recently used comes first, and so does a prompt's end.
        self._by_block: OrderedDict[int, Anchor] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_block)

    def last(self, blocks: Sequence[int]) -> Anchor | None:
        position = bisect_left(blocks, True, key=self._by_block.__contains__)
        return self._by_block[blocks[position]] if position < len(blocks) else None

    def last_cached(self, blocks: Sequence[int]) -> Anchor | None:
        known = filter(None, map(self._by_block.get, blocks))
        return next((anchor for anchor in known if anchor.mark.is_cached), None)

    def place(
        self, blocks: Sequence[int], base: Anchor | None, end: Mark, tokens: float, stored: float
    ) -> None:
        """Spreads the blocks after `base` over the marks up to `end`.

        The prompt has `tokens` in all. Blocks past the `stored` ones get no anchor yet.
        """
        base_size, base_tokens = (base.size, base.tokens) if base else (0, 0.0)
        new_size = (blocks[0] & BLOCK_END) - base_size
        mark = end
        for block in blocks:
            size = block & BLOCK_END
            if size > base_size:
                depth = tokens - max(tokens - base_tokens, 0) * (1 - (size - base_size) / new_size)
                while mark.depth > depth and mark.parent:
                    mark = mark.parent
                if depth <= stored:
                    self._by_block[block] = Anchor(size, depth, mark)
        self.renew(blocks)
        while len(self._by_block) > MAX_ANCHORS:
            self._by_block.popitem(last=False)

    def renew(self, blocks: Sequence[int]) -> None:
        for block in filter(self._by_block.__contains__, blocks):
            self._by_block.move_to_end(block)

    def sweep(self, is_guessed: Callable[[int], bool]) -> None:
        """An evicted block is kept for as long as it contradicts the guess that it is cached."""
        for _ in range(min(len(self._by_block), _SWEPT_AT_ONCE)):
            block, anchor = next(iter(self._by_block.items()))
            if anchor.mark.is_cached or is_guessed(block):
                return
            del self._by_block[block]
