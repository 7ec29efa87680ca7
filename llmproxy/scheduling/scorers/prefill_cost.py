"""The default scorer: weighs a warm cache against load.

    cost = (queued tokens + own uncached tokens + 3 x avoidable tokens) x (requests + 1) x slowness

Without the third term this is LMetric's product (arXiv 2603.15202). Avoidable tokens are those that
the warmest candidate has cached and this one has not: computing them again also takes time and
cache from every later request, which the product alone does not see.
"""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import stand_in
from llmproxy.scheduling.request import Request

_AVOIDABLE_CHARGE = 3
# These three are in tokens of prefill that take as long.
_LEAST_WORK = 32  # even a fully cached prompt takes a step
_ADAPTER_LOAD = 1_000
_ADAPTER_SLOT_WAIT = 20_000  # until all requests of some other adapter have ended
# Past this use, the engine soon holds new requests back or preempts old ones.
_CROWDED_KV = 0.8
_CROWDING_CHARGE = 10
# Fewer cached tokens than this save no time that anyone could measure, so they decide nothing.
_WORTH_KEEPING = 64
# A prefix with this many recent hits is common. Its requests are kept from piling up on one endpoint.
_COMMON = 8
_PILE_UP = 1.2
_PILE_UP_CHARGE = 1000


class PrefillCost:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        tokens = request.prompt_tokens
        expected, popularity = request.pool.cache.warmth(candidates, request.blocks)
        warmest = max(expected)
        # The more requests share a prefix, the sooner one more copy of it pays for itself.
        charge = (1 + _AVOIDABLE_CHARGE) / (1 + (popularity / _COMMON) ** 2)
        if warmest < _WORTH_KEEPING or warmest * charge < _WORTH_KEEPING:
            charge = 0.0
        least = max(tokens - warmest, 0) + _LEAST_WORK
        listed = request.pool.models.get(request.model)
        is_adapter = listed is not None and listed.parent is not None
        typical: Endpoint | None = None
        costs, loads = [], []
        # This runs for every endpoint of every request, so it calls nothing that it can do without.
        for endpoint, cached in zip(candidates, expected, strict=True):
            avoidable = warmest - cached
            work = least + charge * avoidable + endpoint.peer_prefill
            if endpoint.prefill.tokens:
                work += endpoint.prefill.backlog(request.now)
            gauged = endpoint
            if not endpoint.metrics:
                gauged = typical = typical or stand_in(candidates) or endpoint
            if metrics := gauged.metrics:
                if metrics.waiting:
                    # Other clients' prompts are taken to be as long as ours.
                    work += min(metrics.waiting, gauged.outside) * tokens
                if is_adapter:
                    work += _adapter_work(request.model, metrics)
                if metrics.kv_use:
                    excess = metrics.kv_use + (least + avoidable) / gauged.kv_tokens - _CROWDED_KV
                    work *= 1 + _CROWDING_CHARGE * max(excess, 0)
            load = endpoint.sequences + endpoint.peer_in_flight + gauged.outside
            loads.append(load)
            costs.append(work * (load + 1) * endpoint.prefill.pace.slowness)
        if popularity >= _COMMON and warmest * 2 > tokens:
            # Such a request has so little of its own to compute that no load would outweigh the cache.
            limit = max(_PILE_UP * sum(loads) / len(loads) + 0.5, 1)
            for index, load in enumerate(loads):
                if load > limit:
                    costs[index] *= _PILE_UP_CHARGE
        return scores_from_costs(costs)


def _adapter_work(adapter: str, metrics: EngineMetrics) -> int:
    if not metrics.max_adapters or adapter in metrics.running_adapters:
        return 0
    active = metrics.running_adapters | metrics.waiting_adapters
    return _ADAPTER_SLOT_WAIT if len(active - {adapter}) >= metrics.max_adapters else _ADAPTER_LOAD
