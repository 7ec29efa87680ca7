"""What can be set on a simulated server."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SimSettings:
    """The defaults are roughly an 8B model on one H100."""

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
    # A reply ends by itself after this many tokens, unless its request sets a limit, which is always used up.
    reply_tokens: int = 64
    # More than one token in an event saves CPU. The first token always has an event of its own.
    tokens_per_event: int = 1
    # Llama's tokenizer puts a special token before a plain text, and Qwen's does not.
    add_bos: bool = False
    # Older servers ignore `kv_transfer_params.prompt_token_ids`, and start the reply over.
    ignore_prompt_token_ids: bool = False
    # When vLLM is told to stop, it is a race whether its engine aborts the requests or is killed first.
    on_sigterm: Literal["abort", "kill"] = "abort"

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
