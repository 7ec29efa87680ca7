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
        place = request.place
        if place is None:
            return ()
        max_distance = LEVELS.index(self.level)
        return [
            endpoint
            for endpoint in candidates
            if place.distance(endpoint.attributes) <= max_distance and not endpoint.saturated
        ]
