"""The pieces for writing a decision tree in the config."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.contracts import NestedFilter, narrow
from llmproxy.scheduling.request import Request


@dataclass(frozen=True)
class Branch:
    """If `when` keeps any candidate, those go through `then`. If not, all go through `otherwise`."""

    when: NestedFilter
    then: tuple[NestedFilter, ...] = ()
    otherwise: tuple[NestedFilter, ...] = ()

    def __str__(self) -> str:
        return "keeps what its steps keep"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if kept := self.when.filter(request, candidates):
            request.trail.append((self.when, kept))
            return narrow(self.then, request, kept)
        return narrow(self.otherwise, request, candidates)


@dataclass(frozen=True)
class CriticalityAmong:
    among: frozenset[Criticality]

    def __str__(self) -> str:
        return f"keeps all endpoints for {' and '.join(sorted(self.among))} requests"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return candidates if request.criticality in self.among else ()
