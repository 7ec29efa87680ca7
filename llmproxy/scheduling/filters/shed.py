"""Filters that shed load by refusing requests."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.request import Request


def _shed(request: Request) -> Refused:
    message = f"Every endpoint for this model is saturated, so this {request.criticality} request was shed."
    return Refused(429, "shed", message, retry_after=1)


class Shed:
    def __str__(self) -> str:
        return "refuses every request that reaches it"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        raise _shed(request)


class ShedWhenSaturated:
    def __str__(self) -> str:
        return "keeps a sheddable request off saturated endpoints, and refuses it when all are"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if request.criticality != "sheddable":
            return candidates
        if unsaturated := [endpoint for endpoint in candidates if not endpoint.saturated]:
            return unsaturated
        raise _shed(request)
