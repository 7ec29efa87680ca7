"""What the cache view shares with a mirror."""

from collections.abc import Sequence
from typing import NamedTuple

TAG_PREFIX = "llmproxy-"


class Hit(NamedTuple):
    size: float  # The bytes of the prompt that the engine need not compute.
    worth: float  # The same, with less for those in an offload tier.
    tokens: float  # The same in the engine's own tokens.


def tag_of(blocks: Sequence[int]) -> str:
    """It comes from the prompt alone, so every replica that hears of the prompt knows its tag."""
    return f"{TAG_PREFIX}{blocks[0]:x}"
