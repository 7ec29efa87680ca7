"""Finds and removes a client's own transfer parameters.

They name a host for the engine to contact and blocks for it to read, and the engine checks neither.
"""

import json

from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.rewrite import edit_members

_VLLM = frozenset({"kv_transfer_params", "ec_transfer_params"})  # The second is for encoded media.
_SGLANG = (
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
    "bootstrap_pair_key",
    "disagg_prefill_dp_rank",
)
_TOP_LEVEL = _VLLM.union(_SGLANG)
# vLLM's engine looks for the parameters among a request's extra arguments. A client can write those itself:
# as `vllm_xargs`, or on /inference/v1/generate as `sampling_params.extra_args`.
_SUSPECT = _TOP_LEVEL | {"vllm_xargs", "sampling_params"}


def has_foreign_parameters(fields: Json) -> bool:
    return not _SUSPECT.isdisjoint(fields) and bool(_removals(fields))


def without_foreign_parameters(body: bytes) -> bytes:
    """`body` is a JSON object that `read_body` took."""
    return edit_members(body, _removals(json.loads(body)))


def _removals(fields: Json) -> dict[str, object]:
    changes: dict[str, object] = dict.fromkeys(_TOP_LEVEL.intersection(fields))
    if not _VLLM.isdisjoint(arguments := as_object(fields.get("vllm_xargs"))):
        changes["vllm_xargs"] = _without_parameters(arguments)
    sampling = as_object(fields.get("sampling_params"))
    if not _VLLM.isdisjoint(arguments := as_object(sampling.get("extra_args"))):
        changes["sampling_params"] = {**sampling, "extra_args": _without_parameters(arguments)}
    return changes


def _without_parameters(arguments: Json) -> Json:
    return {name: value for name, value in arguments.items() if name not in _VLLM}
