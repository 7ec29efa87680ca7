"""The recent requests and failures of all replicas. Each keeps its own, and is asked."""

import heapq
import re
from collections.abc import Awaitable, Callable
from itertools import chain, islice
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from llmproxy.admin import decisions
from llmproxy.admin.failures import KEPT_FAILURES, Failures, choose_failures
from llmproxy.admin.inquiry import Coverage, Inquiries
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.records import RECENT_REQUESTS, RecentRequests

_COMPLETION_PREFIX = re.compile(r"^(?:chatcmpl|cmpl|embd)-")
_LONGEST_ID = 1024

Summary = dict[str, Any]


class _Essentials(BaseModel):
    """These are the fields of a summary that merging reads."""

    id: str
    time: float
    status: int | None
    error: str | None
    pool: str | None
    key: str | None


def _checked(summary: Summary) -> Summary:
    _Essentials.model_validate(summary, strict=True)
    return summary


_SUMMARIES = TypeAdapter(list[Annotated[Summary, AfterValidator(_checked)]])
_LIMIT = TypeAdapter[int](Annotated[int, Field(gt=0, le=KEPT_FAILURES)])
_ID = TypeAdapter(str)


class Listing(NamedTuple):
    decisions: list[Summary]
    coverage: Coverage


class RequestsView:
    """Gives the answers to `GET /api/decisions`, and our part of them to the replicas that ask."""

    def __init__(self, inquiries: Inquiries, recent: RecentRequests, failures: Failures) -> None:
        self._inquiries = inquiries
        self._recent = recent
        self._failures = failures
        inquiries.answer("admin.latest", _LIMIT, self._own_latest)
        inquiries.answer("admin.failed", _LIMIT, self._own_failed)
        inquiries.answer("admin.explain", _ID, self._own_explanations)

    async def latest(self, limit: int) -> Listing:
        """Lists the latest requests. Of two with one id, it has only the later."""
        lists, coverage = await self._gather("admin.latest", limit, self._own_latest)
        by_id: dict[str, Summary] = {}
        for summary in heapq.merge(*lists, key=lambda each: each["time"], reverse=True):
            by_id.setdefault(summary["id"], summary)
        return Listing(list(by_id.values())[:limit], coverage)

    async def failed(self, limit: int) -> Listing:
        lists, coverage = await self._gather("admin.failed", limit, self._own_failed)
        return Listing(choose_failures(chain(*lists), limit), coverage)

    async def explain(self, request_id: str) -> dict[str, Any]:
        request_id = printable(request_id[:_LONGEST_ID])
        lists, coverage = await self._gather("admin.explain", request_id, self._own_explanations)
        if found := list(chain(*lists)):
            best = max(found, key=lambda each: (each["id"] == request_id, each["time"]))
            return best | coverage.fields()
        message = (
            f"The request {quoted(request_id)} was not found. Each process keeps only its last "
            f"{RECENT_REQUESTS} requests, and its recent failures."
        )
        raise Refused(404, "decision_not_found", " ".join((message, *coverage.gaps)))

    async def _gather(
        self, subject: str, question: object, own_answer: Callable[[Any], Awaitable[list[Summary]]]
    ) -> tuple[list[list[Summary]], Coverage]:
        """The lists come in the order of their members, so that ties fall alike whoever asks."""
        answers, coverage = await self._inquiries.ask(subject, question, _SUMMARIES)
        answers[self._inquiries.member] = await own_answer(question)
        return [answers[member] for member in sorted(answers)], coverage

    async def _own_latest(self, limit: int) -> list[Summary]:
        return [decisions.summarize(record) for record in islice(self._recent.newest_first(), limit)]

    async def _own_failed(self, limit: int) -> list[Summary]:
        return [decisions.summarize(record) for record in self._failures.latest(limit)]

    async def _own_explanations(self, request_id: str) -> list[Summary]:
        # vLLM makes a completion's id from our request id, and an SDK shows that one more readily.
        for each in (request_id, _COMPLETION_PREFIX.sub("", request_id)):
            if record := self._recent.get(each) or self._failures.get(each):
                return [decisions.explain(record)]
        return []
