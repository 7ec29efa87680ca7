"""One request, as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import xxhash

from llmproxy.sim.cache import Block


class Ending(Enum):
    COMPLETED = auto()
    ABORTED = auto()
    # The engine died under the request.
    KILLED = auto()
    # The other server of a split request could not be reached, or never came.
    TRANSFER_FAILED = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """The caller gives the fields up to `blocked`, and the engine keeps the rest."""

    prompt: bytes
    max_tokens: int
    adapter: str | None = None
    cache_salt: str = ""
    # The engine calls this at the first token, then for each event's worth of tokens, and at the end.
    notify: Callable[[], None] = lambda: None
    on_finished: Callable[[], object] = lambda: None
    # An adapter that is loaded from another path under the same name has a cache of its own.
    adapter_path: str = ""
    # The last of the `max_tokens` is the stop token.
    stops: bool = False
    session_id: str | None = None
    full_report: bool = False
    # A prefill leg has this. The engine calls it at the end, and keeps the blocks until `Engine.release`.
    on_prefilled: Callable[[], None] | None = None
    # A decode leg has this. The engine calls it when the prompt has room, and waits for `Engine.receive`.
    on_allocated: Callable[[], None] | None = None
    # A decode leg's usage gives the hit on the prefill server, and not its own.
    reported_hit: int | None = None
    # The request stays in the queue while this is set, and others pass it.
    blocked: bool = False

    # The whole reply is known from the start, and `output_tokens` says how much of it has been generated.
    reply: bytes = b""
    prompt_tokens: int = 0
    output_tokens: int = 0
    last_token_at: float = 0  # This is on the engine's own clock.
    # The first admission found these tokens on the GPU, and in the offload tier or on another server.
    local_tokens: int = 0
    external_tokens: int = 0
    # The request has read wrong KV, so its reply and the blocks that it computes are wrong too.
    garbled: bool = False
    preemptions: int = 0
    ending: Ending | None = None

    hashes: list[int] = field(default_factory=list)
    # These tokens have their KV, or will have it when the current step or transfer ends.
    computed_tokens: int = 0
    allocated_blocks: int = 0
    # These leading blocks are in the prefix cache, where other requests can share them.
    blocks: list[Block] = field(default_factory=list)
    decoding: bool = False

    @property
    def finished(self) -> bool:
        return self.ending is not None

    @property
    def cached_tokens(self) -> int:
        return self.local_tokens + self.external_tokens if self.reported_hit is None else self.reported_hit

    @property
    def digest(self) -> str:
        """Two requests have the same digest if the KV of their prompts is the same."""
        return xxhash.xxh3_64_hexdigest(repr(self.adapter).encode() + self.prompt)

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens
