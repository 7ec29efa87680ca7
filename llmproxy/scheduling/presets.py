"""The named schedulers, each written as it could stand in a config file."""

from types import MappingProxyType

_LOW_LATENCY = {
    "type": "branch",
    "when": "low-queue",
    "then": ["lora-affinity", "least-queue", "least-kv-cache"],
    "otherwise": ["least-queue", "lora-affinity", "least-kv-cache"],
}
# The trees of the Gateway API Inference Extension's scheduler of April 2025.
_GATEWAY_TREE = {
    "type": "branch",
    "when": {"type": "criticality", "among": ["critical"]},
    "then": [_LOW_LATENCY],
    "otherwise": [{"type": "branch", "when": "has-capacity", "then": [_LOW_LATENCY], "otherwise": ["shed"]}],
}

PRESETS = MappingProxyType(
    {
        "balanced": {
            "filters": ["shed-when-saturated", "context-length"],
            "scorers": [
                # More than the others together, so that only saturation moves a session.
                {"type": "session-affinity", "weight": 2},
                {"type": "prefill-cost", "weight": 1},
                {"type": "topology-locality", "weight": 0.25},
            ],
        },
        "gateway": {
            "filters": [_GATEWAY_TREE],
            "scorers": [{"type": "session-affinity", "leave_saturated": False}],
        },
        "least-requests": {"scorers": ["least-requests"]},
        "round-robin": {"scorers": ["round-robin"]},
    }
)

# This chooses among the nearest prefill servers unless `split.scheduler` is set. A prefill has no session,
# and its request has been admitted, so it is not shed.
PREFILL_DEFAULT = MappingProxyType(
    {
        "filters": ["context-length"],
        "scorers": [{"type": "prefill-cost", "weight": 1}, {"type": "topology-locality", "weight": 0.25}],
    }
)
