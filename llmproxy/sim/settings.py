"""What can be set on a simulated server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SimSettings:
    """The defaults are roughly an 8B model on one 80 GB GPU."""

    model: str = "demo"
    loras: tuple[str, ...] = ()
    api_key: str | None = None
    # The speed divides every duration.
    speed: float = 1.0
    max_model_len: int = 131_072
    kv_tokens: int = 400_000
    # The offload tier has this size, and 0 means that there is none.
    offload_tokens: int = 0
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    max_loras: int = 2
    # The length of a reply to a request that sets no limit. A limit is always used up.
    reply_tokens: int = 64
    # More than 1 saves CPU. The first token always has an event of its own.
    tokens_per_event: int = 1

    @property
    def kv_blocks(self) -> int:
        return max(1, self.kv_tokens // self.block_size)

    @property
    def offload_blocks(self) -> int:
        return self.offload_tokens // self.block_size

    @property
    def context_tokens(self) -> int:
        """A request longer than the KV cache could never run, so that bounds the context too."""
        return min(self.max_model_len, self.kv_blocks * self.block_size)
