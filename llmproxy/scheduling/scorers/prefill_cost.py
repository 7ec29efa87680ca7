"""The default scorer: weighs a warm cache against load.

    cost = (queued tokens + own uncached tokens + 3 x avoidable tokens) x (requests + 1) x slowness

Without the third term this is LMetric's product (arXiv 2603.15202). Avoidable tokens are those that
the warmest candidate has cached and this one has not: computing them again also takes time and
cache from every later request, which the product alone does not see.
"""

from collections.abc import Sequence
from operator import attrgetter

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.prompt import BLOCK_END
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import stand_in
from llmproxy.scheduling.request import Request

_AVOIDABLE_CHARGE = 3
# These three are in tokens of prefill that take as long.
_LEAST_WORK = 32  # even a fully cached prompt takes a step
_ADAPTER_LOAD = 1_000
_ADAPTER_SLOT_WAIT = 20_000  # until all requests of some other adapter have ended
# Past this use, the engine soon holds new requests back or preempts old ones.
_CROWDED_KV, _CROWDING_CHARGE = 0.8, 10
# Fewer cached tokens than this save no time that anyone could measure, so they decide nothing.
_WORTH_KEEPING = 64
# A prefix with this many recent hits is common. Its requests are kept from piling up on one endpoint.
_COMMON = 8
_PILE_UP, _PILE_UP_CHARGE = 1.2, 1000
_PREFIXES = attrgetter("prefixes")


class PrefillCost:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        pool, tokens, now = request.pool, request.prompt_tokens, request.now
        deepest = PrefixIndex.search(map(_PREFIXES, candidates), request.blocks)
        warmest = most = 0
        for block in deepest:
            if block & BLOCK_END > most:
                warmest, most = block, block & BLOCK_END
        token_length = pool.token_length.bytes_per_token
        cached, hits = most / token_length, pool.popularity.hits.get(warmest, 0)
        # The more requests share a prefix, the sooner one more copy of it pays for itself.
        charge = (1 + _AVOIDABLE_CHARGE) / (1 + (hits / _COMMON) ** 2)
        if cached < _WORTH_KEEPING or cached * charge < _WORTH_KEEPING:
            charge = 0
        least = tokens - cached + _LEAST_WORK if tokens > cached else _LEAST_WORK
        listed = pool.models.get(request.model)
        is_adapter = listed is not None and listed.parent is not None
        typical: Endpoint | None = None
        costs, loads = [], []
        # This runs for every endpoint of every request, so it makes no call that it can do without.
        for endpoint, block in zip(candidates, deepest):  # noqa: B905
            avoidable, prefill = (most - (block & BLOCK_END)) / token_length, endpoint.prefill
            work = least + charge * avoidable + endpoint.peer_prefill
            if prefill.tokens:
                work += prefill.backlog(now)
            gauged = (
                endpoint if endpoint.metrics else (typical := typical or stand_in(candidates) or endpoint)
            )
            if metrics := gauged.metrics:
                if metrics.waiting:
                    work += min(metrics.waiting, gauged.outside) * tokens  # others' prompts, taken as ours
                if is_adapter:
                    work += _adapter_work(request.model, metrics)
                if kv_use := metrics.kv_use:
                    excess = kv_use + (least + avoidable) / gauged.kv_tokens - _CROWDED_KV
                    if excess > 0:
                        work *= 1 + _CROWDING_CHARGE * excess
            load = endpoint.in_flight + endpoint.peer_in_flight + gauged.outside
            loads.append(load)
            costs.append(work * (load + 1) * prefill.pace.slowness)
        if hits >= _COMMON and cached * 2 > tokens:
            # Such a request has so little of its own to compute that no load would outweigh the cache.
            limit = _PILE_UP * sum(loads) / len(loads) + 0.5
            for index, load in enumerate(loads):
                if load > limit and load > 1:
                    costs[index] *= _PILE_UP_CHARGE
        return scores_from_costs(costs)


def _adapter_work(adapter: str, metrics: EngineMetrics) -> int:
    if not metrics.max_adapters or adapter in metrics.running_adapters:
        return 0
    active = metrics.running_adapters | metrics.waiting_adapters
    return _ADAPTER_SLOT_WAIT if len(active - {adapter}) >= metrics.max_adapters else _ADAPTER_LOAD
