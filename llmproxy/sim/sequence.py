"""One request, as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto


class Ending(Enum):
    COMPLETED = auto()
    ABORTED = auto()
    # The engine died under the request.
    KILLED = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """The caller gives the fields up to `notify`, and the engine keeps the rest."""

    prompt: bytes
    max_tokens: int
    adapter: str | None = None
    cache_salt: str = ""
    # The engine calls this at the first token, then for each event's worth of tokens, and at the end.
    notify: Callable[[], None] = lambda: None

    # The whole reply is known from the start, and `output_tokens` says how much of it has been generated.
    reply: bytes = b""
    prompt_tokens: int = 0
    output_tokens: int = 0
    # This counts the hits on the GPU and in the offload tier, at the first admission only.
    cached_tokens: int = 0
    preemptions: int = 0
    ending: Ending | None = None

    hashes: list[int] = field(default_factory=list)
    # These tokens have their KV, or will have it when the current step or transfer ends.
    computed_tokens: int = 0
    allocated_blocks: int = 0
    # These leading blocks are in the prefix cache, where other requests can share them.
    filled_blocks: int = 0
    decoding: bool = False

    @property
    def finished(self) -> bool:
        return self.ending is not None

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens
