"""The requests that are open in this replica: which of them wait, for how long, and for what.

All of it is counted when someone asks, so it costs a request nothing.
"""

import asyncio
import heapq
from collections.abc import AsyncIterator, Sequence
from time import monotonic
from types import MappingProxyType
from typing import NamedTuple

from llmproxy.telemetry.records import RequestRecord

# Each value completes the words "It waits for".
REASONS = MappingProxyType(
    {
        "room": "room under max_in_flight",
        "cache": "room in a cache",
        "fairness": "its turn at a full endpoint",
        "background": "spare capacity",
        "wake": "its pool to wake",
        "plugin": "the pre-schedule plugin",
    }
)
_SLICE = 2000  # So many records are read in one turn of the event loop.


class Waits(NamedTuple):
    """Counts the requests that wait for one reason."""

    requests: int = 0
    longest_s: float = 0.0

    def plus(self, other: "Waits") -> "Waits":
        return Waits(self.requests + other.requests, max(self.longest_s, other.longest_s))


class KeyLoad(NamedTuple):
    """Counts a key's open requests. A demoted one is also running or waiting."""

    running: int = 0
    waiting: int = 0
    demoted: int = 0

    def plus(self, other: "KeyLoad") -> "KeyLoad":
        return KeyLoad(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


def queued_for(record: RequestRecord, now: float) -> float:
    """A record's own total leaves out the wait that is under way."""
    return record.queued + (now - record.waiting_since if record.waits_for else 0.0)


async def waits_by_pool(records: Sequence[RequestRecord]) -> dict[str, dict[str, Waits]]:
    """Gives each pool's waits by their reason."""
    times: dict[tuple[str, str], list[float]] = {}
    async for part in _in_slices(records):
        now = monotonic()
        for record in part:
            if record.waits_for:
                times.setdefault((record.pool, record.waits_for), []).append(queued_for(record, now))
    pools: dict[str, dict[str, Waits]] = {}
    for (pool, reason), seconds in times.items():
        pools.setdefault(pool, {})[reason] = Waits(len(seconds), max(seconds))
    return pools


async def load_by_key(records: Sequence[RequestRecord]) -> dict[str, KeyLoad]:
    counts: dict[str, list[int]] = {}
    async for part in _in_slices(records):
        for record in part:
            if record.key_name:
                own = counts.setdefault(record.key_name, [0, 0, 0])
                own[bool(record.waits_for)] += 1
                own[2] += record.is_demoted
    return {name: KeyLoad(*own) for name, own in counts.items()}


async def longest_waiting(records: Sequence[RequestRecord], limit: int | None) -> list[RequestRecord]:
    now = monotonic()
    waits: list[tuple[float, int, RequestRecord]] = []
    async for part in _in_slices(records):
        waits += [(-queued_for(each, now), id(each), each) for each in part if each.waits_for]
    return [record for _, _, record in (heapq.nsmallest(limit, waits) if limit else sorted(waits))]


async def _in_slices(records: Sequence[RequestRecord]) -> AsyncIterator[Sequence[RequestRecord]]:
    for start in range(0, len(records), _SLICE):
        if start:
            await asyncio.sleep(0)
        yield records[start : start + _SLICE]
