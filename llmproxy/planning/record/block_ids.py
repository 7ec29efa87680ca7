"""Turns the gateway's hashes of a prompt into a trace's block ids, and finds the prompt's conversation.

The gateway hashes blocks of bytes, of growing sizes, while a trace has blocks of `BLOCK_TOKENS`. Only a whole
prompt's tokens are known. So a prompt takes over the ids of the earlier one that it shares most with, and its
other tokens are taken to be spread evenly over its other bytes.

An id is only the next number of a counter. Nothing in it depends on the text, so no guess can be tested.
"""

from bisect import bisect_left
from collections.abc import Sequence

from llmproxy.planning.trace import BLOCK_TOKENS, UNKNOWN
from llmproxy.protocol.prompt_blocks import BLOCK_END

# Two generations of this many entries are remembered, in about 20 MB. A block has up to 1,000 tokens, so for
# long prompts that is more than a fleet can cache. A larger table would stall the loop when it is freed.
_GENERATION = 2**16
_IDS_PER_ENTRY = 8  # So many ids take the memory of one entry.

# An earlier prompt: its ids, its conversation, and then its offset in bytes and in tokens, first where it
# parted from the prompts before it and then at its end. The garbage collector skips plain tuples of numbers.
_Prompt = tuple[tuple[int, ...], int, int, int, int, int]


class BlockIds:
    def __init__(self, first_id: int, generation: int = _GENERATION) -> None:
        self.next_id = first_id
        self._generation = self._room = generation
        # With any block, each of these has all blocks before it in its prompt. So they can be bisected.
        self._prompts: dict[int, _Prompt] = {}
        self._older_prompts: dict[int, _Prompt] = {}
        self._sessions: dict[bytes, int] = {}
        self._older_sessions: dict[bytes, int] = {}

    def number(
        self, blocks: Sequence[int], tokens: int, session: bytes, is_named: bool
    ) -> tuple[tuple[int, ...], int, int, int]:
        """Gives a line's `hash_ids`, `shared_length`, `shared_id` and `conversation`.

        `blocks` come last first. Unless the client has named its session, a prompt belongs to the
        conversation whose last prompt it goes on from. A conversation is known by an id of its first prompt.
        """
        if self._room <= 0:
            self._older_prompts, self._older_sessions = self._prompts, self._sessions
            self._prompts, self._sessions, self._room = {}, {}, self._generation
        prompts = self._prompts
        new = bisect_left(blocks, True, key=prompts.__contains__)
        if new and blocks[new - 1] in self._older_prompts:
            new = self._recall(blocks, new)

        conversation = self._sessions.get(session, self._older_sessions.get(session)) if is_named else None
        ids: tuple[int, ...] = ()
        offset = shared = 0
        shared_id = UNKNOWN
        if new < len(blocks):
            earlier_ids, earlier_conversation, start, start_tokens, end, end_tokens = prompts[blocks[new]]
            offset = blocks[new] & BLOCK_END
            shared = start_tokens + (end_tokens - start_tokens) * (offset - start) // max(end - start, 1)
            shared = min(shared, tokens - 1 if new else tokens)
            whole, rest = divmod(shared, BLOCK_TOKENS)
            # A last block that is not whole can be shared only by a prompt of the same length.
            ids = earlier_ids if shared == tokens == end_tokens else earlier_ids[:whole]
            shared_id = earlier_ids[whole] if rest else UNKNOWN
            if new and offset == end and not is_named:
                conversation = earlier_conversation

        first = self.next_id
        fresh = -(-tokens // BLOCK_TOKENS) - len(ids)
        ids += tuple(range(first, first + fresh))
        if conversation is None:
            conversation, fresh = first, fresh or 1
        self.next_id += fresh

        # A session that the gateway made up is kept too, since the client may name it from now on.
        self._sessions[session] = conversation
        self._room -= 1 + new + len(ids) // _IDS_PER_ENTRY
        if new:
            prompt = ids, conversation, offset, shared, blocks[0] & BLOCK_END, tokens
            for block in blocks[:new]:
                prompts[block] = prompt
        return ids, shared, shared_id, conversation

    def _recall(self, blocks: Sequence[int], new: int) -> int:
        """Moves a prefix up from the older generation, and gives how many blocks are still new."""
        older = self._older_prompts
        still_new = bisect_left(blocks, True, hi=new, key=older.__contains__)
        recalled = {block: older[block] for block in blocks[still_new:new]}
        self._prompts |= recalled
        sizes = {id(prompt): len(prompt[0]) for prompt in recalled.values()}
        self._room -= len(recalled) + sum(sizes.values()) // _IDS_PER_ENTRY
        return still_new
