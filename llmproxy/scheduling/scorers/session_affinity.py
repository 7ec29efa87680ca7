from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class SessionAffinity:
    """1 for the session's endpoint. While that one is saturated, 1 for those that are not."""

    leave_saturated: bool = True

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float] | None:
        home = request.pool.by_name.get(request.session_endpoint)
        if home is None:
            return None
        if self.leave_saturated and home.saturated:
            return [0.0 if endpoint.saturated else 1.0 for endpoint in candidates]
        return [1.0 if endpoint is home else 0.0 for endpoint in candidates]
