"""What work costs, in seconds, for an 8B model on one H100. docs/simulator.md gives the sources."""

# These three follow published fits to vLLM. Every step reads the weights once, which is its fixed cost.
STEP = 6.5e-3
_PREFILL_TOKEN = 20e-6
_DECODE_SEQUENCE = 25e-6
# These three are derived from FLOPs and from the bandwidth of memory and PCIe. They were not measured.
_ATTENTION_PAIR = 1e-9
_CONTEXT_TOKEN = 45e-9
_TRANSFER_TOKEN = 3e-6
# This one is a guess.
ADAPTER_LOAD = 0.15
KV_BYTES_PER_TOKEN = 128 * 1024
# These links are assumed. Each is a delay and bytes a second, and the index is how many parts of
# region/zone/rack/host two servers share.
_LINKS = ((30e-3, 1.25e9), (2e-3, 3e9), (0.5e-3, 12e9), (0.2e-3, 45e9), (0.1e-3, 200e9))


def prefill_seconds(tokens: int, computed_before: int) -> float:
    mean_attended = computed_before + tokens / 2
    return tokens * (_PREFILL_TOKEN + mean_attended * _ATTENTION_PAIR)


def decode_seconds(sequences: int, context_tokens: int) -> float:
    return sequences * _DECODE_SEQUENCE + context_tokens * _CONTEXT_TOKEN


def transfer_seconds(tokens: int) -> float:
    return tokens * _TRANSFER_TOKEN


def network_seconds(tokens: int, source: str, destination: str) -> float:
    """Gives the time to move KV between two servers, whose locations are region/zone/rack/host."""
    pairs = zip(source.split("/"), destination.split("/"), strict=True)
    shared = next((index for index, (one, other) in enumerate(pairs) if one != other), len(_LINKS) - 1)
    delay, bandwidth = _LINKS[shared]
    return delay + tokens * KV_BYTES_PER_TOKEN / bandwidth
