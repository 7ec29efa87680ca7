from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.gauges import loads
from llmproxy.scheduling.request import Request


class PrefillCost:
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        own = [request.prompt_tokens - request.cached_tokens(endpoint) for endpoint in candidates]
        least, now = min(own), request.now
        return scores_from_costs(
            [
                (endpoint.prefill.backlog(now) + endpoint.peer_prefill + 4 * uncached - 3 * least)
                * (outside + 1)
                for endpoint, uncached, outside in zip(candidates, own, loads(candidates), strict=True)
            ]
        )
