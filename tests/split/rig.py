"""Back ends with roles, and requests long enough to be split."""

import json
from itertools import count

from llmproxy.protocol.routes import Api
from tests.support.backend import answer
from tests.support.proxy import QUICK_POLLS
from tests.support.recordings import recorded
from tests.support.waiting import eventually

PREFILL_HEADER = "X-LLMProxy-Prefill-Endpoint"
PLACES = {
    "host": "kubernetes.io/hostname",
    "rack": "topology.kubernetes.io/rack",
    "zone": "topology.kubernetes.io/zone",
    "region": "topology.kubernetes.io/region",
    "port": "bootstrap-port",
}
_numbers = count()


def cold(words=300):
    """A prompt that shares nothing with any other."""
    number = next(_numbers)
    return " ".join(f"w{number}x{index}" for index in range(words))


def body_for(api, text, **members):
    if api is Api.COMPLETIONS:
        return {"model": "m", "prompt": text, "max_tokens": 8, **members}
    if api is Api.RESPONSES:
        return {"model": "m", "input": text, "max_output_tokens": 8, **members}
    return {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 8, **members}


def member(server, role=None, **place):
    labels = {PLACES[name]: str(value) for name, value in place.items()}
    return {**server.entry, "labels": labels | ({"llm-d.ai/role": role} if role else {})}


def split_pool(*members, pool=None, **split):
    return {
        "discovery": [{"type": "static", "endpoints": list(members)}],
        "monitor": QUICK_POLLS,
        "split": {"min_uncached": 200, **split},
        **(pool or {}),
    }


async def prefill(received):
    """Answers as the recorded vLLM did, with other parameters each time."""
    reply = json.loads(recorded("vllm/split/chat_prefill").body)
    reply["kv_transfer_params"]["remote_request_id"] = f"request-{next(_numbers)}"
    await received.reply(reply)


def failing_with_parameters(script):
    """A decode server that cannot reach its prefill server, and is otherwise sound."""
    return lambda received: (script if "kv_transfer_params" in received.json else answer)(received)


def parameters(backend):
    return [received.json.get("kv_transfer_params") for received in backend.requests]


async def results(running):
    samples = await running.samples()
    return {each.labels["result"]: each.value for each in samples if each.name == "llmproxy_splits_total"}


async def until_idle(running):
    endpoints = running.proxy.runners["default"].pool.endpoints
    await eventually(
        lambda: not any(each.load or each.in_flight or each.prefill.tokens for each in endpoints)
    )
