"""The recent, waiting, failed and resumed requests of all replicas. Each keeps its own, and is asked."""

import heapq
import re
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import chain, islice
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from llmproxy.admin import decisions, waits
from llmproxy.admin.failures import Failures, choose_failures, merge_groups
from llmproxy.admin.inquiry import Coverage, Inquiries
from llmproxy.admin.waits import KeyLoad
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.telemetry.printable import printable
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import RECENT_REQUESTS, RequestRecord
from llmproxy.waiting import TimeSlice

# vLLM makes a reply's id from our request id, which finds a stream before it has ended.
_REPLY_PREFIX = re.compile(r"^[a-z]+[-_]")
_LONGEST_ID = 1024
_KEPT_RESUMES = 100
_SAME_ID = 10  # So many of a replica's requests with one id are given.
MOST_LISTED = 2000  # A replica's answer with more would be too large for the store.

Summary = dict[str, Any]


class _Essentials(BaseModel):
    """These are the fields of a summary that merging reads."""

    id: str
    time: float
    status: int | None
    error: str | None
    pool: str | None
    key: str | None
    queued_s: float
    engine_wait_s: float | None = None


def _checked(summary: Summary) -> Summary:
    _Essentials.model_validate(summary, strict=True)
    return summary


_SUMMARIES = TypeAdapter(list[Annotated[Summary, AfterValidator(_checked)]])
_LIMIT = TypeAdapter[int](Annotated[int, Field(gt=0, le=MOST_LISTED)])
_TEXT = TypeAdapter(str)
_KEY_LOADS = TypeAdapter(dict[str, KeyLoad])


class Listing(NamedTuple):
    decisions: list[Summary]
    coverage: Coverage


class RequestsView:
    """Gives the answers to `GET /api/decisions`, and our part of them to the replicas that ask."""

    def __init__(self, inquiries: Inquiries, recorder: Recorder) -> None:
        self._inquiries = inquiries
        self._recorder = recorder
        self._failures = Failures()
        self._resumed: deque[RequestRecord] = deque(maxlen=_KEPT_RESUMES)
        inquiries.answer("admin.latest", _LIMIT, self._own_latest)
        inquiries.answer("admin.waiting", _LIMIT, self._own_waiting)
        inquiries.answer("admin.failed", _LIMIT, self._own_failed)
        inquiries.answer("admin.failure_groups", _LIMIT, self._own_failure_groups)
        inquiries.answer("admin.resumed", _LIMIT, self._own_resumed)
        inquiries.answer("admin.explain", _TEXT, self._own_explanations)
        inquiries.answer("admin.key_loads", _TEXT, self._own_key_loads)

    def add(self, record: RequestRecord) -> None:
        """Takes any request that has ended, and keeps it if good traffic must not push it out."""
        self._failures.add(record)
        if record.resumes and "resumed" in record.resumes:
            self._resumed.appendleft(record)

    async def latest(self, limit: int) -> Listing:
        """Lists the latest requests. Of two with one id, it has only the later."""
        lists, coverage = await self._gather("admin.latest", limit, self._own_latest)
        by_id: dict[str, Summary] = {}
        for summary in heapq.merge(*lists, key=lambda each: each["time"], reverse=True):
            by_id.setdefault(summary["id"], summary)
        return Listing(list(by_id.values())[:limit], coverage)

    async def waiting(self, limit: int | None) -> Listing:
        """Lists the requests that wait now, here or in an engine, the longest first."""
        answers, coverage = await self._inquiries.ask("admin.waiting", limit or MOST_LISTED, _SUMMARIES)
        if limit is None and any(len(answer) == MOST_LISTED for answer in answers.values()):
            gap = f"Each of the other replicas lists only its {MOST_LISTED} longest waits."
            coverage = coverage._replace(gaps=(*coverage.gaps, gap))
        listed = [*await self._own_waiting(limit), *chain(*answers.values())]
        listed.sort(key=lambda each: each["queued_s"] + (each.get("engine_wait_s") or 0), reverse=True)
        return Listing(listed[:limit], coverage)

    async def failed(self, limit: int) -> Listing:
        lists, coverage = await self._gather("admin.failed", limit, self._own_failed)
        return Listing(choose_failures(chain(*lists), limit), coverage)

    async def failure_groups(self, limit: int) -> Listing:
        """Lists the latest failure of each group, with its `repeats` and when they began (`since`)."""
        lists, coverage = await self._gather("admin.failure_groups", limit, self._own_failure_groups)
        return Listing(choose_failures(merge_groups(chain(*lists)), limit), coverage)

    async def resumed(self, limit: int) -> Listing:
        lists, coverage = await self._gather("admin.resumed", limit, self._own_resumed)
        return Listing(sorted(chain(*lists), key=lambda each: each["time"], reverse=True)[:limit], coverage)

    async def load_by_key(self) -> dict[str, KeyLoad]:
        answers, _ = await self._inquiries.ask("admin.key_loads", "", _KEY_LOADS)
        loads = await waits.load_by_key(self._recorder.open_requests())
        for name, load in chain.from_iterable(answer.items() for answer in answers.values()):
            loads[name] = loads.get(name, KeyLoad()).plus(load)
        return loads

    async def explain(self, given_id: str, ref: str = "") -> dict[str, Any]:
        """Takes a request's id or its reply's. Without a `ref`, it explains the latest such request."""
        given_id = printable(given_id[:_LONGEST_ID])
        # A line break can stand in neither part, because both have been made printable.
        question = f"{given_id}\n{printable(ref[:_LONGEST_ID])}" if ref else given_id
        lists, coverage = await self._gather("admin.explain", question, self._own_explanations)
        found = sorted(
            chain(*lists),
            key=lambda each: (each["id"] == given_id, each.get("reply_id") == given_id, each["time"]),
            reverse=True,
        )
        if best := next((each for each in found if not ref or each.get("ref") == ref), None):
            same_id = [
                {name: each.get(name) for name in ("ref", "time", "status", "error", "failed", "message")}
                for each in found
                if each is not best and each["id"] == best["id"]
            ]
            return best | {"same_id": same_id[:_SAME_ID]} | coverage.fields()
        message = (
            f"The request {quoted(given_id)} was not found. Each process keeps only its open requests, its "
            f"last {RECENT_REQUESTS}, and its recent failures."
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
        return [decisions.summarize(record) for record in islice(self._recorder.recent.newest_first(), limit)]

    async def _own_waiting(self, limit: int | None) -> list[Summary]:
        listed = []
        time_slice = TimeSlice()
        records = self._recorder.open_requests()
        in_engines = await waits.engine_waits(records)
        for record in await waits.longest_waiting(records, in_engines, limit):
            if record.waits_for or record in in_engines:  # Its turn may have come meanwhile.
                listed.append(decisions.summarize(record, in_engines.get(record)))
            await time_slice.yield_if_used_up()
        return listed

    async def _own_failed(self, limit: int) -> list[Summary]:
        return [decisions.summarize(record) for record in self._failures.latest(limit)]

    async def _own_failure_groups(self, limit: int) -> list[Summary]:
        return [
            decisions.summarize(group.records[0])
            | {"group": group.id, "repeats": group.count, "since": decisions.wall_time(group.began)}
            for group in self._failures.groups(limit)
        ]

    async def _own_resumed(self, limit: int) -> list[Summary]:
        return [decisions.summarize(record) for record in islice(self._resumed, limit)]

    async def _own_key_loads(self, _: str) -> dict[str, list[int]]:
        loads = await waits.load_by_key(self._recorder.open_requests())
        return {name: [*load] for name, load in loads.items()}

    async def _own_explanations(self, question: str) -> list[Summary]:
        given_id, _, ref = question.partition("\n")
        recorder = self._recorder
        kept = [*recorder.open_requests(), *recorder.recent.kept(), *self._failures.kept(), *self._resumed]
        by_id = next((each for each in kept if each.id == given_id), None)
        match = by_id or next((each for each in kept if given_id and each.reply_id == given_id), None)
        request_id = match.id if match else _REPLY_PREFIX.sub("", given_id)

        def priority(record: RequestRecord) -> tuple[bool, bool, float]:
            return bool(ref) and decisions.ref_of(record) == ref, record.reply_id == given_id, record.started

        found = {each for each in kept if each.id == request_id}
        in_engines = await waits.engine_waits(recorder.open_requests())
        return [
            decisions.explain(record, engine_wait=in_engines.get(record))
            for record in heapq.nlargest(_SAME_ID, found, key=priority)
        ]
