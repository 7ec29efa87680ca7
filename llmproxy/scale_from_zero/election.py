"""Leader election among replicas, for each pool, by heartbeats.

Only a pool's leader scales it, so replicas need not agree on anything else, such as a group's places.

A replica sends its heartbeat and reads the others' in one step, so of any two at least one sees the other.
Hence a leader that has announced a drain either waits for a new replica, or the new replica sees the drain
before it sends any request.
"""

import asyncio
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from llmproxy.cluster.members import LIFETIME, Members
from llmproxy.cluster.store import Store, StoreDown
from llmproxy.scale_from_zero.heartbeat import Heartbeat, PoolReport
from llmproxy.scale_from_zero.phases import Phase
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_INTERVAL = 0.1
_FAST_INTERVAL = 0.04  # while requests wait or a pool drains
_IDLE_INTERVAL = 1.0  # while no pool has an activator
# A scale-down may rely on a view of the other replicas for this long after it was read.
_VIEW_LIFETIME = 1.0
# A silent replica gives up its seniority before the others drop it, so it cannot return as a second leader.
_RENEW_DEADLINE = LIFETIME - 1
# A silent replica may still have requests on a pool for this long. It covers the slowest rejoin of the store.
_HEARTBEAT_TTL = 10.0
# Returns each stored heartbeat as (replica, age in ms, JSON), deletes the expired ones, and stores ours.
_EXCHANGE_SCRIPT = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ttl = tonumber(ARGV[3])
local fields = redis.call('HGETALL', KEYS[1])
local found = {}
for i = 1, #fields, 2 do
  local at, heartbeat = string.match(fields[i + 1], '^(%d+) (.*)$')
  if at and math.abs(now - at) < ttl then
    table.insert(found, {fields[i], math.max(now - at, 0), heartbeat})
  else
    redis.call('HDEL', KEYS[1], fields[i])
  end
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('PEXPIRE', KEYS[1], ttl)
return found
"""


@dataclass(frozen=True)
class ClusterView:
    """What the other replicas report of one pool. The defaults describe a proxy that runs alone."""

    leader: PoolReport | None = None  # None means that this replica leads.
    peers: list[PoolReport] = field(default_factory=list)
    used_at: float = -math.inf  # When a peer last used the pool.
    # Until this moment, no replica that is missing from `peers` can be using the pool.
    complete_until: float = math.inf
    # The id of the drain that every peer has confirmed. None means that there is nobody to ask.
    confirmed_drain: str | None = None


ALONE = ClusterView()
# With this view a replica wakes a pool by itself, but never scales it down.
UNKNOWN = ClusterView(complete_until=-math.inf, confirmed_drain="")


class Participant(Protocol):
    """One pool's side of the election."""

    def report(self) -> PoolReport | None:
        """Gives None if the pool needs no leader."""

    def update_view(self, view: ClusterView) -> None:
        """Called after every heartbeat, even one that did not reach the store."""


class _Received(NamedTuple):
    sent_at: float
    heartbeat: Heartbeat


class _Rank(NamedTuple):
    """The replica with the lowest rank leads."""

    not_acting: bool  # A replica keeps the lead while its activator runs, so that runs do not overlap.
    starting: bool  # A replica that has yet to learn the pool's phase comes last.
    since: int
    replica: str


class LeaderElection:
    """Exchanges heartbeats, and tells each pool's controller who leads and what the others need."""

    def __init__(self, store: Store, members: Members, participants: Mapping[str, Participant]) -> None:
        self._store = store
        self._members = members
        self._participants = participants  # by pool name, and changed by reloads
        self._tasks = Tasks()
        self._heartbeat_due = asyncio.Event()
        # Each replica's last heartbeat is kept until it expires, so emptying the store changes no leader.
        self._received: dict[str, _Received] = {}
        self._last_sent = b""  # It is empty if our last heartbeat named no pool.
        self._last_sent_at = -math.inf
        self._member_since = 0  # on the store's clock
        self._all_readable = True
        # Since this moment the store has lost no heartbeat, and we have been able to read them all.
        self._in_sync_since = math.inf

    async def start(self) -> None:
        """Call this after the store's start and before the first request, which must not miss a drain."""
        await self._run_round()
        self._tasks.keep_running(self._run_forever)

    def send_heartbeat_soon(self) -> None:
        self._heartbeat_due.set()

    async def close(self) -> None:
        """Resigns with a heartbeat that names no pool, so that the next replica leads at once."""
        await self._tasks.close()
        await self._exchange_heartbeats({})

    async def _run_forever(self) -> None:
        while True:
            self._heartbeat_due.clear()
            reports = await self._run_round()
            async with move_on_after(_interval(reports.values())):
                await self._heartbeat_due.wait()

    async def _run_round(self) -> dict[str, PoolReport]:
        """Sends one heartbeat and gives every participant a new view. Returns what they had reported."""
        # The copy keeps a pool that a reload adds meanwhile out of this round, in which it has no report.
        participants = dict(self._participants)
        reports = {pool: report for pool, each in participants.items() if (report := each.report())}
        await self._exchange_heartbeats(reports)
        now = monotonic()
        for pool, participant in participants.items():
            participant.update_view(self._view(pool, reports[pool], now) if pool in reports else UNKNOWN)
        return reports

    async def _exchange_heartbeats(self, reports: dict[str, PoolReport]) -> None:
        try:
            if reports or self._last_sent:
                await self._swap(reports)
        except StoreDown:
            self._in_sync_since = math.inf
        cutoff = monotonic() - _HEARTBEAT_TTL
        self._received = {name: each for name, each in self._received.items() if each.sent_at > cutoff}

    async def _swap(self, reports: dict[str, PoolReport]) -> None:
        store = self._store
        if not store.up:
            raise StoreDown  # Its clock may not be known yet.
        sent_at = monotonic()
        if sent_at - self._last_sent_at > _RENEW_DEADLINE:
            self._member_since = store.to_shared_time(sent_at)
            self._in_sync_since = math.inf
        heartbeat = Heartbeat(v=1, since=self._member_since, pools=reports).model_dump_json().encode()
        # We date it ourselves. A frozen store runs the command when it thaws, and it must not look new then.
        dated = b"%d %b" % (store.to_shared_time(sent_at) // 1000, heartbeat)
        ttl_ms = int(_HEARTBEAT_TTL * 1000)
        [stored] = await store.run(
            ("EVAL", _EXCHANGE_SCRIPT, 1, store.key("scaling"), store.replica_id, dated, ttl_ms)
        )
        self._read_heartbeats(stored)
        self._last_sent = heartbeat if reports else b""
        self._last_sent_at = sent_at

    def _read_heartbeats(self, stored: list[tuple[bytes, int, bytes]]) -> None:
        now = monotonic()
        ours_was_kept = False  # If the store has lost ours, it may have lost others too.
        all_readable = True
        for name, age_ms, data in stored:
            replica = name.decode(errors="replace")
            if replica == self._store.replica_id:
                ours_was_kept = data == self._last_sent
                continue
            try:
                received = _Received(now - age_ms / 1000, Heartbeat.model_validate_json(data))
            except ValueError:
                all_readable = False
            else:
                self._received[replica] = received
                self._members.heard_from(replica, received.sent_at)
        if self._all_readable and not all_readable:
            log.warning("Another replica's report cannot be read, so no pool is scaled down")
        self._all_readable = all_readable
        self._in_sync_since = min(self._in_sync_since, now) if ours_was_kept and all_readable else math.inf

    def _view(self, pool: str, own: PoolReport, now: float) -> ClusterView:
        known = {name: each for name, each in self._received.items() if pool in each.heartbeat.pools}
        live = {name: each for name, each in known.items() if name in self._members}
        reports = {name: each.heartbeat.pools[pool] for name, each in live.items()}

        ranks = [_rank(reports[name], each.heartbeat.since, name) for name, each in live.items()]
        ranks.append(_rank(own, self._member_since, self._store.replica_id))
        last_uses = [each.sent_at - reports[name].unused_for for name, each in live.items()]
        # A replica that has fallen silent, or whose heartbeat we may have missed, may be using the pool.
        is_complete = len(live) == len(known) and now - self._in_sync_since >= _HEARTBEAT_TTL
        is_confirmed = all(report.drain == own.drain for report in reports.values())
        return ClusterView(
            leader=reports.get(min(ranks).replica),
            peers=list(reports.values()),
            used_at=max(last_uses, default=-math.inf),
            complete_until=self._last_sent_at + _VIEW_LIFETIME if is_complete else -math.inf,
            confirmed_drain=own.drain if is_confirmed else "",
        )


def _rank(report: PoolReport, since: int, replica: str) -> _Rank:
    return _Rank(not report.acting, report.phase is Phase.STARTING, since, replica)


def _interval(reports: Collection[PoolReport]) -> float:
    if any(report.waiting or report.phase is Phase.DRAINING for report in reports):
        return _FAST_INTERVAL
    return _INTERVAL if reports else _IDLE_INTERVAL
