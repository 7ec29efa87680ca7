from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class SessionAffinity:
    """Scores 1 for the session's endpoint or, while that one is saturated, for those that are not."""

    leave_saturated: bool = True

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float] | None:
        bound = request.pool.by_name.get(request.session_endpoint)
        if bound is None:
            return None
        if self.leave_saturated and bound.saturated:
            return [0.0 if endpoint.saturated else 1.0 for endpoint in candidates]
        return [1.0 if endpoint is bound else 0.0 for endpoint in candidates]
