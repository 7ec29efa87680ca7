"""The default scorer: weighs a warm cache against load.

    cost = (queued tokens + own uncached tokens + 3 x avoidable tokens) x (requests + 1) x slowness

Without the third term this is LMetric's product (arXiv 2603.15202). Avoidable tokens are those that
the warmest candidate has cached and this one has not: computing them again also takes time and
cache from every later request, which the product alone does not see.
"""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.protocol.engine_metrics import EngineMetrics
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
        deepest = PrefixIndex.search([endpoint.prefixes for endpoint in candidates], blocks)
        warmest = max(set(deepest), key=BLOCK_END.__and__)
        most_cached, token_length = warmest & BLOCK_END, pool.token_length.bytes_per_token
        least = max(tokens - most_cached / token_length, 0) + _LEAST_WORK
        charge = 1.0 + _AVOIDABLE_CHARGE
        if warmest and (users := pool.prefix_users.get(warmest)):
            # Many requests at once share this prefix, so one more copy of it pays for itself.
            # Without this, a popular system prompt would keep all its traffic on one endpoint.
            charge /= 1 + users * users / 4
        listed = pool.models.get(request.model)
        is_adapter = listed is not None and listed.parent is not None
        costs = []
        # This runs for every endpoint of every request, so it makes no call that it can do without.
        for endpoint, block, load in zip(candidates, deepest, loads(candidates), strict=True):
            avoidable, prefill = (most_cached - (block & BLOCK_END)) / token_length, endpoint.prefill
            work = least + charge * avoidable + endpoint.peer_prefill
            if prefill.tokens:
                work += prefill.backlog(now)
            if metrics := endpoint.metrics:
                if metrics.waiting:
                    work += min(metrics.waiting, endpoint.outside) * tokens  # others' prompts, taken as ours
                if is_adapter:
                    work += _adapter_work(request.model, metrics)
                if kv_use := metrics.kv_use:
                    excess = kv_use + (least + avoidable) / endpoint.kv_tokens - _CROWDED_KV
                    if excess > 0:
                        work *= 1 + _CROWDING_CHARGE * excess
            costs.append(work * (load + 1) * prefill.pace.slowness)
        return scores_from_costs(costs)


def _adapter_work(adapter: str, metrics: EngineMetrics) -> int:
    if not metrics.max_adapters or adapter in metrics.running_adapters:
        return 0
    active = metrics.running_adapters | metrics.waiting_adapters
    return _ADAPTER_SLOT_WAIT if len(active - {adapter}) >= metrics.max_adapters else _ADAPTER_LOAD
