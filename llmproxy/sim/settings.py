"""What can be set on a simulated server."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SimSettings:
    """The defaults are roughly an 8B model on one H100."""

    model: str = "demo"
    loras: tuple[str, ...] = ()
    api_key: str | None = None
    # The speed divides every duration except a lease.
    speed: float = 1.0
    max_model_len: int = 131_072
    kv_tokens: int = 400_000
    # The offload tier has this size, and 0 means that there is none.
    offload_tokens: int = 0
    block_size: int = 64
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    max_loras: int = 2
    # This is the length of a reply with its stop token. A request's limit replaces it, and is always used up.
    reply_tokens: int = 64
    # More than one token in an event saves CPU. The first token always has an event of its own.
    tokens_per_event: int = 1
    # Llama's tokenizer puts a special token before a plain text, and Qwen's does not.
    add_bos: bool = False
    # Without this or a connector, `kv_transfer_params.prompt_token_ids` is ignored without a word.
    enable_prompt_token_ids: bool = False
    enable_tokenizer_info_endpoint: bool = False
    # When vLLM is told to stop, it is a race whether its engine aborts the requests or is killed first.
    on_sigterm: Literal["abort", "kill"] = "abort"

    # Each data-parallel rank has its own queue, and a cache of `kv_tokens`.
    ranks: int = 1
    # The metrics report all ranks as one engine. vLLM never does; this shows what seeing ranks is worth.
    hide_ranks: bool = False

    # KV events need the `events` extra.
    kv_events: bool = False
    # Older servers send each event as an array, which has no session id.
    kv_events_form: Literal["map", "array"] = "map"
    # Both ports rise by the rank. 0 takes free ones.
    kv_events_port: int = 0
    kv_replay_port: int = 0
    # This many batches can be replayed, and 0 means that there is no replay socket.
    kv_replay_batches: int = 10_000

    # A server needs a connector to take part in a split request.
    kv_connector: Literal["nixl", "mooncake", "sglang"] | None = None
    kv_role: Literal["producer", "consumer", "both"] = "both"
    # None stands for the connector's own default.
    kv_lease_seconds: float | None = None
    # This is the port of the side channel and of the bootstrap server. 0 takes a free one.
    transfer_port: int = 0
    # This is vLLM's `kv_load_failure_policy: recompute`.
    recompute_on_failure: bool = False
    # The time of a transfer depends on how much of this two servers share.
    location: str = "region/zone/rack/host"

    def __post_init__(self) -> None:
        if self.location.count("/") != 3:
            raise ValueError(f"the location {self.location!r} is not of the form region/zone/rack/host")
        if self.kv_connector == "sglang" and self.kv_role == "both":
            raise ValueError("the sglang connector needs the role producer or consumer")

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
