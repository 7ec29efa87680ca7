import math
from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


class ContextLength:
    """Keeps the endpoints whose context fits the request, or else those with the longest, which judge it."""

    def __str__(self) -> str:
        return "keeps endpoints whose max_model_len fits the request, or else the longest"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        needed = request.context_needed
        if needed <= request.pool.shortest_context:
            return candidates
        lengths = [endpoint.context_length(request.model) or math.inf for endpoint in candidates]
        required = min(needed, max(lengths))
        return [endpoint for endpoint, length in zip(candidates, lengths, strict=True) if length >= required]
