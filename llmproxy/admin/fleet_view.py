"""Pools and endpoints as all replicas see them, merged into one answer.

Counts of requests are summed. Each replica judges an endpoint's health by itself, so the answer has the state
that most of them see, and every problem that any of them sees. The result does not depend on who asks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter

from llmproxy.admin import fleet
from llmproxy.admin.history import History
from llmproxy.admin.inquiry import Coverage, Inquiries
from llmproxy.admin.served_models import unserved_models
from llmproxy.admin.silence import Ages, ages_of, silent_servers
from llmproxy.admin.verdict import assess, is_serving
from llmproxy.admin.waits import Waits, waits_by_pool
from llmproxy.admission.queue import WaitQueue
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.waiting import TimeSlice

_SUBJECT = "admin.fleet"
_MAX_PROBLEMS = 10  # of one endpoint

K = TypeVar("K")
T = TypeVar("T")
# An endpoint that is leaving may have the name of a newer one, so its id has its URL too.
_Id = tuple[str, str, str]


class _Row(NamedTuple):
    """This is all that a replica says of a sound endpoint which the asker also finds sound."""

    pool: str
    name: str
    url: str
    state: str
    drained: bool
    in_flight: int
    requests: int


class _Description(BaseModel):
    """The fields that are declared are those that merging reads."""

    model_config = ConfigDict(extra="allow")


class _Pool(_Description):
    name: str
    in_flight: int
    queued: int
    held: dict[str, int]


class _Endpoint(_Description):
    pool: str
    name: str
    url: str
    state: str
    in_flight: int
    peer_in_flight: int
    problems: list[str]
    misconfigured: bool
    role: str | None
    model: str | None = None


class _Report(BaseModel):
    pools: list[_Pool]
    rows: list[_Row]
    endpoints: list[_Endpoint]
    problems: list[str]
    waits: dict[str, dict[str, Waits]] = {}  # by pool and reason
    ages: list[tuple[_Id, Ages]] = []


_QUESTION = TypeAdapter(set[_Id])
_REPORT = TypeAdapter(_Report)


class FleetView:
    """Gives the answer to `GET /api/endpoints`, and our part of it to the replicas that ask."""

    def __init__(
        self,
        inquiries: Inquiries,
        queue: WaitQueue,
        history: History,
        own_problems: Callable[[], list[str]],
        dispatcher: Dispatcher,
    ) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._inquiries = inquiries
        self._queue = queue
        self._history = history
        self._own_problems = own_problems
        self._dispatcher = dispatcher
        inquiries.answer(_SUBJECT, _QUESTION, self._answer)

    async def describe(self) -> dict[str, Any]:
        own = _Report.model_validate(await self._report(await self._describe_endpoints(), sound=set()))
        sound = [_id(each) for each in own.endpoints if _is_sound(each.state, each.problems)]
        others, coverage = await self._inquiries.ask(_SUBJECT, sound, _REPORT)
        reports = [report for _, report in sorted({**others, self._inquiries.member: own}.items())]
        endpoints = await _merge_endpoints(own, reports, coverage)
        problems = dict.fromkeys(problem for report in reports for problem in report.problems)
        fields = coverage.fields()
        pools = _merge_pools(own, reports, endpoints)
        await self._compare_servers(pools, endpoints, _merge_ages(reports))
        described = {
            "pools": pools,
            "endpoints": endpoints,
            "problems": [*problems, fields["partial"]] if coverage.gaps else list(problems),
            "draining": self._dispatcher.is_draining,
            **fields,
        }
        return described | {"verdict": assess(described, self._history.last_minute())}

    async def _compare_servers(
        self, pools: list[dict[str, Any]], endpoints: list[dict[str, Any]], ages: Mapping[_Id, Ages]
    ) -> None:
        """Adds each server's ages, and what can be said of it only beside the others of its pool."""
        members = _group((each["pool"], each) for each in endpoints)
        configured = self._configured_models()
        speeds, now = self._history.speeds, self._history.clock()
        time_slice = TimeSlice()
        for pool in pools:
            own = members.get(pool["name"], [])
            serving = {each["url"]: each for each in own if is_serving(each)}
            known = self.pools.get(pool["name"])  # Another replica may have a pool that we lack.
            wanted = configured.get(pool["name"], ())
            pool["unserved_models"] = unserved_models(known, serving, wanted) if known else []
            compared: dict[str, dict[str, Any]] = {}
            for urls in _group((each["role"], url) for url, each in serving.items()).values():
                compared |= speeds.compare(urls, now)
            ids = ((each["pool"], each["name"], each["url"]) for each in own)
            busy = {each[2]: ages[each] for each in ids if each in ages}
            silent = dict(silent_servers(own, busy, speeds, now))
            for each in own:
                url = each["url"]
                each.update(
                    speed=compared.get(url),
                    oldest_request_s=busy[url].oldest_request_s if url in busy else None,
                    engine_wait_s=busy[url].engine_wait_s if url in busy else 0.0,
                    is_silent=url in silent,
                    silent_s=silent.get(url, 0.0),
                )
            await time_slice.yield_if_used_up()

    def _configured_models(self) -> dict[str, list[str]]:
        """Gives the names that the config's `models` lead to, by pool."""
        routing = self._dispatcher.resolver.routing
        found = filter(None, map(routing.catalog.resolve, routing.config.models))
        return _group((each.pool.name, each.target) for each in found)

    async def describe_one(self, pool: Pool, endpoint: Endpoint) -> dict[str, Any]:
        # The endpoint may leave while the others are asked.
        found = fleet.describe_endpoint(pool, endpoint, self._history)
        described = await self.describe()
        for each in described["endpoints"]:
            if (each["pool"], each["url"]) == (pool.name, endpoint.url):
                found = each
        return {**found, "partial": described["partial"], "coverage": described["coverage"]}

    async def _answer(self, sound: set[_Id]) -> dict[str, Any]:
        # A replica that has yet to poll the endpoints has no requests on them, and no opinion of them.
        endpoints = await self._describe_endpoints() if self._dispatcher.ready.is_set() else []
        return await self._report(endpoints, sound)

    async def _describe_endpoints(self) -> list[dict[str, Any]]:
        described = []
        time_slice = TimeSlice()
        for pool, endpoint in fleet.members(self.pools.values()):
            described.append(fleet.describe_endpoint(pool, endpoint, self._history))
            await time_slice.yield_if_used_up()
        return described

    async def _report(self, endpoints: list[dict[str, Any]], sound: set[_Id]) -> dict[str, Any]:
        waits = await waits_by_pool(self._dispatcher.services.recorder.open_requests())
        return {
            "pools": [fleet.describe_pool(pool, self._queue.waiting[pool]) for pool in self.pools.values()],
            "rows": [[each[field] for field in _Row._fields] for each in endpoints],
            "endpoints": [
                each
                for each in endpoints
                if (each["pool"], each["name"], each["url"]) not in sound
                or not _is_sound(each["state"], each["problems"])
            ],
            "problems": self._own_problems(),
            "waits": {pool: {why: [*each] for why, each in own.items()} for pool, own in waits.items()},
            "ages": [
                ((pool.name, endpoint.name, endpoint.url), [*ages])
                for pool, endpoint in fleet.members(self.pools.values())
                if (ages := ages_of(endpoint))
            ],
        }


def _id(endpoint: _Row | _Endpoint) -> _Id:
    return endpoint.pool, endpoint.name, endpoint.url


def _is_sound(state: str, problems: list[str]) -> bool:
    return state == State.READY and not problems


def _merge_pools(
    own: _Report, reports: list[_Report], endpoints: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    ready = Counter(each["pool"] for each in endpoints if each["state"] == State.READY)
    in_order = [own, *(report for report in reports if report is not own)]
    merged = []
    for name, views in _group((pool.name, pool) for report in in_order for pool in report.pools).items():
        held: Counter[str] = Counter()
        for view in views:
            held.update(view.held)
        waits: dict[str, Waits] = {}
        for report in reports:
            for reason, more in report.waits.get(name, {}).items():
                waits[reason] = waits.get(reason, Waits()).plus(more)
        totals = {
            "waits": {reason: each._asdict() for reason, each in waits.items()},
            "ready": ready[name],
            "in_flight": sum(view.in_flight for view in views),
            "queued": sum(view.queued for view in views),
            "held": dict(held),
        }
        merged.append(views[0].model_dump() | totals)
    return merged


async def _merge_endpoints(own: _Report, reports: list[_Report], coverage: Coverage) -> list[dict[str, Any]]:
    rows = _group((_id(row), row) for report in reports for row in report.rows)
    views = _group((_id(view), view) for report in reports for view in report.endpoints)
    own_views = {_id(view): view for view in own.endpoints}
    merged = []
    time_slice = TimeSlice()
    for each in dict.fromkeys([*own_views, *views]):
        # Whoever describes an endpoint has a row for it too, unless the answer was damaged.
        if each in rows:
            unaccounted = _unaccounted(own_views.get(each), rows[each]) if coverage.gaps else 0
            merged.append(_merge_endpoint(rows[each], views[each]) | {"peer_in_flight": unaccounted})
        await time_slice.yield_if_used_up()
    return merged


def _merge_endpoint(rows: list[_Row], views: list[_Endpoint]) -> dict[str, Any]:
    votes = Counter(row.state for row in rows)
    if votes[State.EJECTED]:
        # A replica that began after the server died has it starting, which is the same news.
        votes[State.EJECTED] += votes.pop(State.STARTING, 0)
    # In a tie, bad news wins. Among the views of one state, the one with most to say does.
    typical = max(views, key=lambda view: (votes[view.state], view.state != State.READY, len(view.problems)))
    drained = sum(row.drained for row in rows)
    seen = Counter(problem for view in views for problem in view.problems)
    problems = [
        problem if count == len(rows) else f"{problem} (Seen by {count} of {len(rows)} processes.)"
        for problem, count in seen.items()
    ]
    return typical.model_dump() | {
        "problems": problems[:_MAX_PROBLEMS],
        "drained": drained > 0,
        "drain_pending": len(rows) - drained if drained else 0,
        "in_flight": sum(row.in_flight for row in rows),
        "requests": sum(row.requests for row in rows),
    }


def _merge_ages(reports: list[_Report]) -> dict[_Id, Ages]:
    by_id = _group(pair for report in reports for pair in report.ages)
    return {each: Ages(*map(max, zip(*ages, strict=True))) for each, ages in by_id.items()}


def _unaccounted(own: _Endpoint | None, rows: list[_Row]) -> int:
    """Gives the requests that replicas which did not answer have reported with their load."""
    if own is None:
        return 0
    return max(own.in_flight + own.peer_in_flight - sum(row.in_flight for row in rows), 0)


def _group(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups
