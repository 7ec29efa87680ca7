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
        if bound.ranks:
            return self._score_ranks(request, candidates)
        if self.leave_saturated and bound.saturated:
            return _unsaturated(candidates)
        return [1.0 if endpoint is bound else 0.0 for endpoint in candidates]

    def _score_ranks(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        homes = [candidate for candidate in candidates if request.is_home(candidate)]
        if self.leave_saturated and homes and all(home.saturated for home in homes):
            return _unsaturated(candidates)
        return [1.0 if request.is_home(candidate) else 0.0 for candidate in candidates]


def _unsaturated(candidates: Sequence[Endpoint]) -> Sequence[float]:
    return [0.0 if endpoint.saturated else 1.0 for endpoint in candidates]
