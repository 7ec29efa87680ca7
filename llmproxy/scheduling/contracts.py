"""What filters and scorers promise.

Neither changes any state, so a dry run is free. A plugin of any kind that has state adds hooks:

    async def start(self, pool)           before its first call
    async def close(self)                 at shutdown, or when a reload replaces it
    def picked(self, request, endpoint)   after a real pick
    def scraped(self, endpoint)           after fresh metrics arrived
"""

from collections.abc import Sequence
from typing import Annotated, Protocol

from llmproxy.config.values import nested_plugin
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


class Filter(Protocol):
    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Gives the candidates to keep, from a set that is never empty.

        Keeping none skips this filter. To turn the request away, raise `Refused`.
        """
        ...


class Scorer(Protocol):
    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float] | None:
        """Gives each candidate 0 to 1, in their order. None gives 0 to all."""
        ...


NestedFilter = Annotated[Filter, nested_plugin("filter")]


def scores_from_costs(costs: Sequence[float]) -> list[float]:
    """The cheapest scores 1, and one that costs twice as much 0.5."""
    least = min(costs)
    return [least / cost if cost > least else 1.0 for cost in costs]


def narrow(filters: Sequence[Filter], request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    for step in filters:
        candidates = step.filter(request, candidates) or candidates
        request.trail.append((step, candidates))
    return candidates
