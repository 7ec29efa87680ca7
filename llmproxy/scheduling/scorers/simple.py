"""Scorers that each look at one thing."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import kv_uses, queue_depths, stand_in
from llmproxy.scheduling.request import Request


class LeastRequests:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        typical = None if all(endpoint.metrics for endpoint in candidates) else stand_in(candidates)
        unknown = typical.outside if typical else 0
        return scores_from_costs([e.load + 1 + (0 if e.metrics else unknown) for e in candidates])


class PrefixCache:
    """The share of the prompt that the endpoint is likely to have cached."""

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        return [request.cached_tokens(endpoint) / request.prompt_tokens for endpoint in candidates]


class QueueDepth:
    """1 for the shortest queue and 0 for the longest, in proportion between."""

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        depths = queue_depths(candidates)
        longest, spread = max(depths), max(depths) - min(depths)
        return [(longest - depth) / spread if spread else 1.0 for depth in depths]


class KvCache:
    """The free share of the KV cache."""

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        return [1 - use for use in kv_uses(candidates)]
