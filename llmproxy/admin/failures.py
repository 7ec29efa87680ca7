"""Recent failures, kept apart from good traffic.

Failures with one status, error, pool and key are of one *kind*. Those that also have the same model and the
same words are repeats, and form a *group*. Room is shared among the groups, both in memory and in a listing.
So a flood, such as a client that retries with a wrong key, hides no other failure.
"""

import re
from collections import deque
from collections.abc import Hashable, Iterable
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from xxhash import xxh3_64_hexdigest

from llmproxy.telemetry.records import RequestRecord

KEPT_FAILURES = 1000
# Clients choose some of the words, so a kind's further groups are merged into one.
_GROUPS_OF_A_KIND = 16
_WORDS_COMPARED = 200
_NUMBERS = re.compile(r"\d[\w.,-]*")  # Counts and ids differ from one repeat to the next.

T = TypeVar("T")


class Group:
    """The repeats of one failure."""

    def __init__(self, name: Hashable, first: RequestRecord) -> None:
        self.id = xxh3_64_hexdigest(ascii(name).encode())  # It is the same in every replica.
        self.records: deque[RequestRecord] = deque()  # The newest comes first.
        self.count = 0  # It includes those whose records have been dropped.
        self.began = first.started


class Failures:
    """The records of the last `KEPT_FAILURES` failed requests, in groups."""

    def __init__(self) -> None:
        # At both levels, the one that failed last comes last.
        self._by_kind: dict[Hashable, dict[Hashable, Group]] = {}
        self._count = 0

    def add(self, record: RequestRecord) -> None:
        """Takes any request that has ended, and keeps it if its client got an error."""
        if not has_failed(record):
            return
        kind = (record.status, record.error, record.pool, record.key_name)
        groups = self._by_kind[kind] = self._by_kind.pop(kind, {})
        words: Hashable = (record.requested_model, _NUMBERS.sub("", record.message[:_WORDS_COMPARED]))
        if words not in groups and len(groups) >= _GROUPS_OF_A_KIND:
            words = None
        group = groups.pop(words) if words in groups else Group((kind, words), record)
        groups[words] = group
        group.records.appendleft(record)
        group.count += 1
        self._count += 1
        if self._count > KEPT_FAILURES:
            self._drop_one()

    def kept(self) -> list[RequestRecord]:
        return [record for group in self.groups(KEPT_FAILURES) for record in group.records]

    def groups(self, limit: int) -> list[Group]:
        return _take_in_turns((reversed(each.values()) for each in reversed(self._by_kind.values())), limit)

    def latest(self, limit: int) -> list[RequestRecord]:
        chosen = _take_in_turns((group.records for group in self.groups(limit)), limit)
        return sorted(chosen, key=lambda record: record.started, reverse=True)

    def _drop_one(self) -> None:
        places = ((kind, *item) for kind, groups in self._by_kind.items() for item in groups.items())
        kind, words, group = max(places, key=lambda place: len(place[2].records))
        group.records.pop()
        self._count -= 1
        if not group.records:
            del self._by_kind[kind][words]
            if not self._by_kind[kind]:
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


def merge_groups(summaries: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Takes the latest failure of each replica's groups, and gives one for each group."""
    merged: dict[str, dict[str, Any]] = {}
    for summary in sorted(summaries, key=lambda summary: summary["time"], reverse=True):
        latest = merged.setdefault(summary["group"], summary)
        if latest is not summary:
            latest["repeats"] += summary["repeats"]
            latest["since"] = min(latest["since"], summary["since"])
    return list(merged.values())


def _take_in_turns(kinds: Iterable[Iterable[T]], limit: int) -> list[T]:
    """Takes the first of each kind, then the second of each, and so on."""
    in_turns = chain.from_iterable(zip_longest(*kinds))
    return list(islice((each for each in in_turns if each is not None), limit))
