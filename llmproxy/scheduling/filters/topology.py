from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.topology import LEVELS, Level
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class TopologyAffinity:
    level: Level = "zone"

    def __str__(self) -> str:
        return f"keeps unsaturated endpoints in the request's {self.level}, if there are any"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        place, farthest = request.place, LEVELS.index(self.level)
        if place is None:
            return ()
        return [
            endpoint
            for endpoint in candidates
            if place.distance(endpoint.attributes) <= farthest and not endpoint.saturated
        ]
