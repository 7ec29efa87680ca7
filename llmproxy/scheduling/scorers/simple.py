"""Scorers that each look at one thing."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import kv_uses, loads, queue_depths
from llmproxy.scheduling.request import Request


class LeastRequests:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        return scores_from_costs([load + 1 for load in loads(candidates)])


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
