"""Follows the blocks that an engine stores for one prompt, and anchors the prompt's bytes to them."""

from collections.abc import Sequence

from llmproxy.fleet.mirror.anchors import Anchor, Anchors
from llmproxy.fleet.mirror.marks import Mark, Marks, stride_at
from llmproxy.protocol.kv_events import Stored
from llmproxy.protocol.prompt import BLOCK_END

# Engines compute long prompts in chunks of more tokens than this, so a smaller store ends its prompt.
_SMALLEST_CHUNK = 512
# Our estimate of a prompt's tokens can be off by this share.
_ESTIMATE_ERROR = 0.25


class Chain:
    def __init__(self, blocks: Sequence[int], estimated_tokens: float, now: float) -> None:
        self.blocks = blocks
        self.heard_at = now
        self._size = blocks[0] & BLOCK_END
        self.has_reused_reply: bool | None = None  # None unless the prompt continues an earlier one.
        self._estimated_tokens = estimated_tokens
        self._tail: Mark | None = None
        self._is_tail_spare = False  # It is a mark only because it is the last block so far.
        self._prompt_end: Anchor | None = None  # None until the whole prompt is stored.
        self._base: Anchor | None = None  # The last anchor that was right before this prompt came.
        # While the depth of the first store's parent is a guess, these marks move with that guess.
        self._floating: list[Mark] = []
        self._known_hit = 0
        self._stored_tokens = 0

    def begin(self, event: Stored, marks: Marks, anchors: Anchors) -> None:
        """Finds where the first store hangs, which is the engine's true hit. It precedes `count_stored`."""
        if event.parent is None:
            return
        anchor = anchors.last(self.blocks)
        self._tail = marks.get(event.parent) or self._guess_parent(event, anchor, marks)
        if anchor is None or anchor.size == self._size or not anchor.mark.on_gpu or self._floating:
            return
        if anchor.reply is None:
            # Prompts part here, as they do after a system prompt. The next one will hit just as much.
            anchor.mark = self._tail
            anchor.tokens = self._tail.depth
        elif anchor.reply.on_gpu and anchor.reply.depth > anchor.tokens + event.block_size:
            self.has_reused_reply = self._tail.depth > anchor.tokens

    def is_continued_by(self, event: Stored) -> bool:
        return event.parent == (self._tail.key if self._tail else None)

    def extend(self, event: Stored, marks: Marks, anchors: Anchors) -> None:
        if not self.is_continued_by(event):
            return  # It belongs to another reply to the same prompt.
        is_first = not self._stored_tokens
        # A reply fills one block at a time.
        is_of_prompt = is_first or len(event.keys) > 1
        if not is_of_prompt and self._prompt_end is None:
            self._anchor(anchors, event.block_size, is_whole=True)
        tail = self._add_marks(event, marks, is_of_prompt)
        if is_first:
            self._base = self._find_base(anchors, tail, event.block_size)
        if is_of_prompt:
            self._stored_tokens += len(event.keys) * event.block_size
            self._move_floating(event.block_size)
            missing = self._estimated_tokens - tail.depth
            is_whole = missing < max(_ESTIMATE_ERROR * self._estimated_tokens, _SMALLEST_CHUNK)
            self._anchor(anchors, event.block_size, is_whole)
        if self._prompt_end:
            self._prompt_end.reply = tail

    def _find_base(self, anchors: Anchors, tail: Mark, block_size: int) -> Anchor | None:
        base = anchors.last_cached(self.blocks)
        if base and base.size == self._size and tail.depth > base.tokens + block_size:
            return None  # The same prompt was cut short before, and was taken to be whole.
        return base

    def _anchor(self, anchors: Anchors, block_size: int, is_whole: bool) -> None:
        """A prompt is computed in chunks, and may be aborted. So only what is stored is anchored."""
        assert self._tail is not None
        # On average, half a block of the prompt is left over after its last full one.
        stored = self._tail.depth + block_size / 2
        anchors.place(
            self.blocks, self._base, self._tail, stored if is_whole else self._estimated_tokens, stored
        )
        self._prompt_end = anchors.last(self.blocks) if is_whole else None

    def _add_marks(self, event: Stored, marks: Marks, is_of_prompt: bool) -> Mark:
        tail = self._tail
        depth = tail.depth if tail else 0
        if tail and self._is_tail_spare:
            marks.discard(tail)
            tail = tail.parent
        for key in event.keys:
            depth += event.block_size
            position = depth // event.block_size
            is_due = position % stride_at(position) == 0
            mark = marks.get(key)
            self._is_tail_spare = not (mark or is_due or is_of_prompt)
            if mark is None and (is_due or key == event.keys[-1]):
                mark = marks.add(key, depth, tail)
                if self._floating and is_of_prompt:
                    self._floating.append(mark)
            tail = mark or tail
        assert tail is not None
        self._tail = tail
        return tail

    def _guess_parent(self, event: Stored, anchor: Anchor | None, marks: Marks) -> Mark:
        """The parent lies between two marks, or was stored for another client or before we listened."""
        assert event.parent is not None
        before = anchor.mark.last_on_gpu() if anchor else None
        if anchor and before is anchor.mark:
            self._known_hit = max(int(anchor.tokens), before.depth + event.block_size)
        elif before:
            stride = stride_at(before.depth // event.block_size)
            self._known_hit = before.depth + max(stride // 2, 1) * event.block_size
        self._known_hit -= self._known_hit % event.block_size
        parent = marks.add(event.parent, self._known_hit, before)
        self._floating.append(parent)
        return parent

    def _move_floating(self, block_size: int) -> None:
        """What the engine did not store of the prompt, it must have had. That may be more than we knew of."""
        if not self._floating:
            return
        hit = self._known_hit
        rest = self._estimated_tokens - self._stored_tokens
        is_whole = self._stored_tokens < _SMALLEST_CHUNK
        if not hit or (is_whole and rest > hit + _ESTIMATE_ERROR * self._estimated_tokens):
            hit = max(int(rest) // block_size, 1) * block_size
        shift = hit - self._floating[0].depth
        for mark in self._floating:
            mark.depth += shift
