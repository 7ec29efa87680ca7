import math
from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request

# The token count is an estimate, and erring toward the longer context costs little.
_MARGIN = 1.25


class ContextLength:
    """Never refuses. If the estimate fits nowhere, the engine with the longest context decides."""

    def __str__(self) -> str:
        return "keeps endpoints whose max_model_len fits the request, or else the longest"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        needed = request.prompt_tokens * _MARGIN + request.max_tokens
        if needed <= request.pool.shortest_context:
            return candidates
        lengths = [_context_length(endpoint, request.model) for endpoint in candidates]
        required = min(needed, max(lengths))
        return [endpoint for endpoint, length in zip(candidates, lengths, strict=True) if length >= required]


def _context_length(endpoint: Endpoint, model: str) -> float:
    listed = endpoint.models.get(model) if endpoint.models else None
    return (listed and listed.max_tokens) or math.inf
