from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.config.values import Fraction
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class TopologyLocality:
    """Scores 1 on the request's host. Each parameter is the score when that is the tightest level shared."""

    rack: Fraction = 0.75
    zone: Fraction = 0.5
    region: Fraction = 0.25

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float] | None:
        if (place := request.place) is None:
            return None
        by_distance = (1.0, self.rack, self.zone, self.region, 0.0)
        return [by_distance[place.distance(endpoint.attributes)] for endpoint in candidates]
