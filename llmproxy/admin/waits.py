"""The requests that are open in this replica: which of them wait, for how long, and for what.

All of it is counted when someone asks, so it costs a request nothing.
"""

import asyncio
import heapq
import math
from collections.abc import AsyncIterator, Mapping, Sequence
from time import monotonic
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from llmproxy.fleet.endpoint import Endpoint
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

T = TypeVar("T")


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


def waiting_in_engine(endpoint: Endpoint, oldest_first: Sequence[T]) -> Sequence[T]:
    """Takes our requests on an endpoint, and gives those that are thought to be in its engine's queue.

    An engine tells only its queue's length. It starts requests in order, so the newest of ours wait.
    """
    if not (metrics := endpoint.metrics) or not metrics.waiting:
        return ()
    running = math.ceil(len(oldest_first) * metrics.running / (metrics.running + metrics.waiting))
    return oldest_first[running:]


async def engine_waits(records: Sequence[RequestRecord]) -> dict[RequestRecord, float]:
    """Gives the requests that wait in an engine's queue, each with its seconds there."""
    by_endpoint: dict[Endpoint, list[RequestRecord]] = {}
    async for part in _in_slices(records):
        for record in part:
            if record.endpoint and not record.waits_for:
                by_endpoint.setdefault(record.endpoint, []).append(record)
    now = monotonic()
    return {
        record: now - _sent_at(record)
        for endpoint, own in by_endpoint.items()
        if endpoint.metrics and endpoint.metrics.waiting
        for record in waiting_in_engine(endpoint, sorted(own, key=_sent_at))
        if record.first_token is None
    }


def _sent_at(record: RequestRecord) -> float:
    return record.started + record.queued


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
    in_engines = await engine_waits(records)
    async for part in _in_slices(records):
        for record in part:
            if record.key_name:
                own = counts.setdefault(record.key_name, [0, 0, 0])
                own[bool(record.waits_for) or record in in_engines] += 1
                own[2] += record.is_demoted
    return {name: KeyLoad(*own) for name, own in counts.items()}


async def longest_waiting(
    records: Sequence[RequestRecord], in_engines: Mapping[RequestRecord, float], limit: int | None
) -> list[RequestRecord]:
    now = monotonic()
    waits = {record: record.queued + seconds for record, seconds in in_engines.items()}
    async for part in _in_slices(records):
        waits |= {each: queued_for(each, now) for each in part if each.waits_for}
    return heapq.nlargest(limit or len(waits), waits, key=waits.__getitem__)


async def _in_slices(records: Sequence[RequestRecord]) -> AsyncIterator[Sequence[RequestRecord]]:
    for start in range(0, len(records), _SLICE):
        if start:
            await asyncio.sleep(0)
        yield records[start : start + _SLICE]
