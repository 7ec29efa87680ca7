"""Cuts a prompt's bytes into blocks, and chains their hashes.

Replicas of different releases exchange these numbers, so the cuts and the hash must not change.
"""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

# A block is one 64-bit number: a hash, above the offset in the content at which the block ends.
BLOCK_END = 2**23 - 1
BLOCK_HASH = 2**64 - 1 - BLOCK_END
# Content past either limit, about a million tokens, counts as never cached.
MAX_BLOCKS = 4096
MAX_HASHED_BYTES = 2**22

_SMALLEST_BLOCK = 256
_LARGEST_BLOCK = 4096
# A block is longer than the smallest by an eighth of its offset, so it reaches the largest size here.
_GROWTH_ENDS = (_LARGEST_BLOCK - _SMALLEST_BLOCK) * 8
# Slices of a memoryview copy nothing, which repays making one for a message longer than this.
_WORTH_A_VIEW = 2 * _LARGEST_BLOCK


def hash_blocks(messages: Sequence[bytes], salt: int = 0) -> list[int]:
    """Each message ends a block, so a turn of any length tells two conversations apart.

    Blocks grow with their position: short prompts are matched finely, and long ones stay cheap.
    """
    blocks: list[int] = []
    link = salt
    offset = 0
    for message in messages:
        start = 0
        size = len(message)
        data = memoryview(message) if size > _WORTH_A_VIEW else message
        while start < size:
            stop = start + (_SMALLEST_BLOCK + offset // 8 if offset < _GROWTH_ENDS else _LARGEST_BLOCK)
            if stop > size:
                stop = size
            link = xxh3_64_intdigest(data[start:stop], link)
            offset += stop - start
            start = stop
            blocks.append(link & BLOCK_HASH | offset)
            if offset >= MAX_HASHED_BYTES:
                return blocks[:MAX_BLOCKS]
        if len(blocks) >= MAX_BLOCKS:
            return blocks[:MAX_BLOCKS]
    return blocks
