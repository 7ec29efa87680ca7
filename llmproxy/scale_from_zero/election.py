"""Leader election among replicas, for each pool, by heartbeats. Each worker counts as a replica here.

Only a pool's leader scales it, so replicas need not agree on anything else, such as a group's places.

Of any two replicas at least one sees the other. Hence a leader that has announced a drain either waits for a
new replica, or the new replica sees the drain before it sends any request.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple, Protocol

from llmproxy.scale_from_zero.exchange import Exchange, Received, StoreExchange, WorkerExchange
from llmproxy.scale_from_zero.heartbeat import Heartbeat, PoolReport
from llmproxy.scale_from_zero.phases import Phase
from llmproxy.state.bus import BusDown
from llmproxy.state.deployment import Deployment
from llmproxy.tasks import Tasks

log = logging.getLogger(__name__)

_INTERVAL = 0.1
_FAST_INTERVAL = 0.04  # while requests wait or a pool drains
_IDLE_INTERVAL = 1.0  # while no pool has an activator
# A scale-down may rely on a view of the other replicas for this long after it was read.
_VIEW_LIFETIME = 1.0
# The others replace a leader that has been silent for this long.
_LEASE = 3.0
# A silent replica gives up its seniority sooner than that, so that it cannot return as a second leader.
_RENEW_DEADLINE = 2.0
# A silent replica may still have requests on a pool for this long. It covers the slowest rejoin of the store.
_HEARTBEAT_TTL = 10.0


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


class _Peer(NamedTuple):
    seen_at: float
    heartbeat: Heartbeat


class _Rank(NamedTuple):
    """The replica with the lowest rank leads."""

    not_acting: bool  # A replica keeps the lead while its activator runs, so that runs do not overlap.
    starting: bool  # A replica that has yet to learn the pool's phase comes last.
    since: int
    replica: str


class LeaderElection:
    def __init__(self, deployment: Deployment, participants: Callable[[], Mapping[str, Participant]]) -> None:
        machine = deployment.machine
        self._workers = _Electorate(WorkerExchange(machine.bus)) if machine else None
        self._replicas = _Electorate(StoreExchange(deployment.store)) if deployment.store else None
        self._electorates = [each for each in (self._workers, self._replicas) if each]
        self._participants = participants  # by pool name
        self._tasks = Tasks()
        self._heartbeat_due = asyncio.Event()

    async def start(self) -> None:
        """Call this after the store's start and before the first request, which must not miss a drain."""
        await self._run_round()
        self._tasks.keep_running(self._run_forever)

    def send_heartbeat_soon(self) -> None:
        self._heartbeat_due.set()

    async def close(self) -> None:
        """Resigns with a heartbeat that names no pool, so that the next replica leads at once."""
        await self._tasks.close()
        for electorate in self._electorates:
            await electorate.exchange_heartbeats({})

    async def _run_forever(self) -> None:
        while True:
            self._heartbeat_due.clear()
            reports = await self._run_round()
            with suppress(TimeoutError):
                async with asyncio.timeout(_interval(reports.values())):
                    await self._heartbeat_due.wait()

    async def _run_round(self) -> dict[str, PoolReport]:
        """Sends one heartbeat and gives every participant a new view. Returns what they had reported."""
        # The copy keeps a pool that a reload adds meanwhile out of this round, in which it has no report.
        participants = dict(self._participants())
        reports = {pool: report for pool, each in participants.items() if (report := each.report())}
        for electorate in self._electorates:
            await electorate.exchange_heartbeats(reports)
        now = monotonic()
        for pool, participant in participants.items():
            participant.update_view(self._view(pool, reports[pool], now) if pool in reports else UNKNOWN)
        return reports

    def _view(self, pool: str, own: PoolReport, now: float) -> ClusterView:
        if not (self._workers and self._replicas):
            return self._electorates[0].view(pool, own, now)
        if self._workers.live(pool, now).keys() <= self._replicas.live(pool, now).keys():
            return self._replicas.view(pool, own, now)
        # Not all workers reach the store. They elect one of their own, who wakes the pool but never stops it.
        return replace(self._workers.view(pool, own, now), complete_until=-math.inf)


class _Electorate:
    """Those whose heartbeats one exchange carries."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        # A peer is remembered until its heartbeat expires, so that emptying the store changes no leader.
        self._peers: dict[str, _Peer] = {}
        self._last_sent = b""  # It is empty if our last heartbeat named no pool.
        self._last_sent_at = -math.inf
        self._member_since = 0  # on the shared clock
        self._all_readable = True
        # Since this moment the store has lost no heartbeat, and we have been able to read them all.
        self._in_sync_since = math.inf

    async def exchange_heartbeats(self, reports: dict[str, PoolReport]) -> None:
        try:
            if reports or self._last_sent:
                await self._swap(reports)
        except BusDown:
            self._in_sync_since = math.inf
        now = monotonic()
        self._peers = {
            name: peer for name, peer in self._peers.items() if now - peer.seen_at < _HEARTBEAT_TTL
        }

    async def _swap(self, reports: dict[str, PoolReport]) -> None:
        if not self._exchange.up:
            raise BusDown
        sent_at = monotonic()
        if sent_at - self._last_sent_at > _RENEW_DEADLINE:
            self._member_since = self._exchange.to_shared_time(sent_at)
            self._in_sync_since = math.inf
        heartbeat = Heartbeat(v=1, since=self._member_since, pools=reports).model_dump_json().encode()
        self._read_heartbeats(await self._exchange.swap(heartbeat, sent_at, _HEARTBEAT_TTL))
        self._last_sent = heartbeat if reports else b""
        self._last_sent_at = sent_at

    def _read_heartbeats(self, received: list[Received]) -> None:
        now = monotonic()
        ours_was_kept = False  # If the store has lost ours, it may have lost others too.
        all_readable = True
        for replica, age, data in received:
            if replica == self._exchange.member:
                ours_was_kept = data == self._last_sent
                continue
            try:
                self._peers[replica] = _Peer(now - age, Heartbeat.model_validate_json(data))
            except ValueError:
                all_readable = False
        if self._all_readable and not all_readable:
            log.warning("Another replica's report cannot be read, so no pool is scaled down")
        self._all_readable = all_readable
        self._in_sync_since = min(self._in_sync_since, now) if ours_was_kept and all_readable else math.inf

    def live(self, pool: str, now: float) -> dict[str, _Peer]:
        return {
            name: peer
            for name, peer in self._peers.items()
            if pool in peer.heartbeat.pools and now - peer.seen_at < _LEASE
        }

    def view(self, pool: str, own: PoolReport, now: float) -> ClusterView:
        live = self.live(pool, now)
        reports = {name: peer.heartbeat.pools[pool] for name, peer in live.items()}

        ranks = [self._rank(reports[name], peer.heartbeat.since, name) for name, peer in live.items()]
        ranks.append(self._rank(own, self._member_since, self._exchange.member))
        last_uses = [peer.seen_at - reports[name].unused_for for name, peer in live.items()]
        # A replica that has fallen silent, or whose heartbeat we may have missed, may be using the pool.
        known = sum(pool in peer.heartbeat.pools for peer in self._peers.values())
        is_in_sync = self._exchange.is_reliable or now - self._in_sync_since >= _HEARTBEAT_TTL
        is_complete = len(live) == known and is_in_sync
        is_confirmed = all(report.drain == own.drain for report in reports.values())
        return ClusterView(
            leader=reports.get(min(ranks).replica),
            peers=list(reports.values()),
            used_at=max(last_uses, default=-math.inf),
            complete_until=self._last_sent_at + _VIEW_LIFETIME if is_complete else -math.inf,
            confirmed_drain=own.drain if is_confirmed else "",
        )

    def _rank(self, report: PoolReport, since: int, replica: str) -> _Rank:
        # Workers start together. If the lead went to the first that is ready, two could take it at once.
        is_starting = report.phase is Phase.STARTING and not self._exchange.is_reliable
        return _Rank(not report.acting, is_starting, since, replica)


def _interval(reports: Collection[PoolReport]) -> float:
    if any(report.waiting or report.phase is Phase.DRAINING for report in reports):
        return _FAST_INTERVAL
    return _INTERVAL if reports else _IDLE_INTERVAL
