"""Recent failures, kept apart from good traffic.

Room is shared among kinds of failure, both in memory and in a listing. So a flood of one kind, such as a
client that retries with a wrong key, hides no other.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from llmproxy.telemetry.records import RequestRecord

KEPT_FAILURES = 1000

T = TypeVar("T")


class Failures:
    """The records of the last `KEPT_FAILURES` failed requests, by kind."""

    def __init__(self) -> None:
        # The kind that failed last comes last. Within a kind, the newest failure comes first.
        self._by_kind: dict[Hashable, deque[RequestRecord]] = {}
        self._count = 0

    def add(self, record: RequestRecord) -> None:
        """Takes any request that has ended, and keeps it if its client got an error."""
        if not has_failed(record):
            return
        kind = (record.status, record.error, record.pool, record.key_name)
        kept = self._by_kind.pop(kind, None) or deque()
        kept.appendleft(record)
        self._by_kind[kind] = kept
        self._count += 1
        if self._count > KEPT_FAILURES:
            self._drop_one()

    def get(self, request_id: str) -> RequestRecord | None:
        found = [record for kept in self._by_kind.values() for record in kept if record.id == request_id]
        return max(found, key=lambda record: record.started, default=None)

    def latest(self, limit: int) -> list[RequestRecord]:
        chosen = _take_in_turns(reversed(self._by_kind.values()), limit)
        return sorted(chosen, key=lambda record: record.started, reverse=True)

    def _drop_one(self) -> None:
        kind, kept = max(self._by_kind.items(), key=lambda item: len(item[1]))
        kept.pop()
        self._count -= 1
        if not kept:
            del self._by_kind[kind]


def has_failed(record: RequestRecord) -> bool:
    """A stream that began with status 200 can still end with a back end's error, which has a message."""
    return record.failed or bool(record.message)


def choose_failures(summaries: Iterable[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """Chooses among the summaries of several replicas' failures, and gives the newest first."""
    # A summary's time is rounded, so failures with equal times keep the order in which they were given.
    ordered = sorted(summaries, key=lambda summary: summary["time"], reverse=True)
    places_by_kind: dict[Hashable, list[int]] = {}
    for place, summary in enumerate(ordered):
        kind = (summary["status"], summary["error"], summary["pool"], summary["key"])
        places_by_kind.setdefault(kind, []).append(place)
    return [ordered[place] for place in sorted(_take_in_turns(places_by_kind.values(), limit))]


def _take_in_turns(kinds: Iterable[Iterable[T]], limit: int) -> list[T]:
    """Takes the first of each kind, then the second of each, and so on."""
    in_turns = chain.from_iterable(zip_longest(*kinds))
    return list(islice((each for each in in_turns if each is not None), limit))
