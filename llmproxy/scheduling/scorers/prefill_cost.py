"""The default scorer: weighs a warm cache against load.

    cost = (queued tokens + own uncached tokens + 3 x avoidable tokens) x (requests + 1) x slowness

Without the third term this is LMetric's product (arXiv 2603.15202). Avoidable tokens are those that
the warmest candidate has cached and this one has not: computing them again also takes time and
cache from every later request, which the product alone does not see.
"""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.prompt import BLOCK_END
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import loads
from llmproxy.scheduling.request import Request

_AVOIDABLE_CHARGE = 3
# These three are in tokens of prefill that take as long.
_LEAST_WORK = 32  # even a fully cached prompt takes a step
_ADAPTER_LOAD = 1_000
_ADAPTER_SLOT_WAIT = 20_000  # until all requests of some other adapter have ended
# Past this use, the engine soon holds new requests back or preempts old ones.
_CROWDED_KV, _CROWDING_CHARGE = 0.8, 10


class PrefillCost:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        pool, blocks, tokens, now = request.pool, request.blocks, request.prompt_tokens, request.now
        deepest = [endpoint.prefixes.deepest(blocks) for endpoint in candidates]
        warmest = max(deepest, key=BLOCK_END.__and__)
        token_length = pool.token_length.bytes_per_token
        least = max(tokens - (warmest & BLOCK_END) / token_length, 0) + _LEAST_WORK
        charge = (1 + _AVOIDABLE_CHARGE) / token_length
        if warmest and (users := pool.prefix_users.get(warmest)):
            # Many requests at once share this prefix, so one more copy of it pays for itself.
            # Without this, a popular system prompt would keep all its traffic on one endpoint.
            charge /= 1 + users * users / 4
        listed = pool.models.get(request.model)
        is_adapter = listed is not None and listed.parent is not None
        costs = []
        for endpoint, block, load in zip(candidates, deepest, loads(candidates), strict=True):
            avoidable, prefill = (warmest & BLOCK_END) - (block & BLOCK_END), endpoint.prefill
            work = least + charge * avoidable + endpoint.peer_prefill
            if prefill.tokens:
                work += prefill.backlog(now)
            if metrics := endpoint.metrics:
                if metrics.waiting:
                    work += min(metrics.waiting, endpoint.outside) * tokens  # others' prompts, taken as ours
                if is_adapter:
                    work += _adapter_work(request.model, endpoint)
                if metrics.kv_use:
                    needed = (least + avoidable / token_length) / endpoint.kv_tokens
                    work *= 1 + _CROWDING_CHARGE * max(metrics.kv_use + needed - _CROWDED_KV, 0)
            costs.append(work * (load + 1) * prefill.pace.slowness)
        return scores_from_costs(costs)


def _adapter_work(adapter: str, endpoint: Endpoint) -> int:
    metrics = endpoint.metrics
    if not metrics or not metrics.max_adapters or adapter in metrics.running_adapters:
        return 0
    active = metrics.running_adapters | metrics.waiting_adapters
    return _ADAPTER_SLOT_WAIT if len(active - {adapter}) >= metrics.max_adapters else _ADAPTER_LOAD
