"""The first filter of the pass that picks a prefill server, where a request's place is its decode server."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.topology import LEVELS, NOT_NEAR, Place
from llmproxy.scheduling.request import Request


class Nearest:
    type_name = "nearest"  # It has this name among the filters of an explained decision.

    def __str__(self) -> str:
        return "keeps the unsaturated endpoints that are nearest to the decode server"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """When all are saturated it keeps all, since the shortest queue then matters more than distance."""
        unsaturated = [endpoint for endpoint in candidates if not endpoint.saturated]
        if not unsaturated or request.place is None:
            return unsaturated or candidates
        distances = [_distance(request.place, endpoint) for endpoint in unsaturated]
        least = min(distances)
        return [each for each, distance in zip(unsaturated, distances, strict=True) if distance == least]


def _distance(place: Place, endpoint: Endpoint) -> int:
    """Names of racks repeat between zones, so a level counts as shared only if no looser one differs."""
    distance = NOT_NEAR
    for index in reversed(range(len(LEVELS))):
        ours, theirs = place[index], endpoint.attributes.get(LEVELS[index])
        if ours and theirs:
            if ours != theirs:
                break
            distance = index
    return distance
