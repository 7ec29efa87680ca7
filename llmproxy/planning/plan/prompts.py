"""Finds what a trace's prompts have in common, and writes each as a few blocks of the gateway's kind.

A block here ends only where two prompts part, or where one ends. So a prompt has about a block for each turn,
however long it is, and that is what makes a plan fast.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from llmproxy.planning.trace import BLOCK_TOKENS, Line
from llmproxy.protocol.prompt_blocks import BLOCK_END

# The gateway measures prompts in bytes, and takes a token to have this many until it learns better.
TOKEN_BYTES = 4
_LONGEST = BLOCK_END // TOKEN_BYTES

Blocks = tuple[int, ...]


def tokens_up_to(block: int) -> int:
    """Gives the length of a prompt that ends with this block."""
    return (block & BLOCK_END) // TOKEN_BYTES


def hashed_block_at(tokens: int) -> float:
    """Gives the length of the block that `protocol.prompt_blocks` cuts after so many tokens.

    A recording shows that two prompts are equal only up to the end of such a block, or of a message.
    """
    return min(64 + tokens / 8, 1024)


@dataclass(eq=False, slots=True)
class _Branch:
    """The part of a prompt, from `start` to `end`, that it does not take over from another."""

    parent: "_Branch | None"
    start: int
    end: int
    cuts: set[int] = field(default_factory=set)
    # For a place where prompts seem to part: the last of them, for as long as each may go on from the last.
    tips: "dict[int, _Branch | None]" = field(default_factory=dict)


def blocks_of(trace: Sequence[Line]) -> list[Blocks]:
    """Gives each line's blocks, the first first."""
    branches, ends = _grow_tree(trace)
    numbers = count(BLOCK_END + 1, BLOCK_END + 1)
    paths: defaultdict[_Branch | None, dict[int, Blocks]] = defaultdict(dict, {None: {0: ()}})
    for branch in branches:
        path = paths[branch.parent][branch.start]
        for cut in sorted(branch.cuts):
            path = paths[branch][cut] = (*path, next(numbers) | cut * TOKEN_BYTES)
    return [paths[branch][end] for branch, end in (ends[index] for index in range(len(trace)))]


def _grow_tree(trace: Sequence[Line]) -> tuple[list[_Branch], dict[int, tuple[_Branch | None, int]]]:
    """Gives the branches, each after its parent, and where each line's prompt ends."""
    branches: list[_Branch] = []
    ends: dict[int, tuple[_Branch | None, int]] = {}
    owners: dict[int, _Branch | None] = {}  # By block id.
    # A line refers only to ids that were given out before its own, which is not the order of arrival.
    for index in sorted(range(len(trace)), key=lambda index: max(trace[index].hash_ids, default=0)):
        line = trace[index]
        ids, length = line.hash_ids, min(line.input_length, _LONGEST)
        known = len(ids)
        while known and ids[known - 1] not in owners:
            known -= 1
        branch, shared = (owners[ids[known - 1]], known * BLOCK_TOKENS) if known else (None, 0)
        if line.shared_id is not None and line.shared_id in owners and line.shared_length > shared:
            branch, shared = owners[line.shared_id], line.shared_length
        shared = min(shared, length, branch.end if branch else 0)
        while branch and shared <= branch.start:
            branch = branch.parent
        fork, place = branch, shared
        # A history that grows within one message seems to part from its last turn just before that ends.
        tip = fork.tips.get(place, fork) if fork else None
        goes_on = tip is not None and place < tip.end < length and tip.end - place <= hashed_block_at(place)
        if tip and goes_on:
            branch, shared = tip, tip.end
        if branch:
            branch.cuts.add(shared)
        if shared < length:
            branches.append(branch := _Branch(branch, shared, length, {length}))
        if fork:
            fork.tips[place] = branch if goes_on else None
        owners.update(dict.fromkeys(ids[known:], branch))
        ends[index] = branch, length
    return branches, ends
