"""The first filter of the pass that picks a prefill server, where a request's place is its decode server."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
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
        distances = [request.place.distance(endpoint.attributes) for endpoint in unsaturated]
        least = min(distances)
        return [each for each, distance in zip(unsaturated, distances, strict=True) if distance == least]
