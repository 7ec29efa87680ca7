"""Applies the other workers' and replicas' load and prefix events to our own view of the fleet."""

import asyncio
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.state.bus import replica_of
from llmproxy.state.timeslice import TimeSlice
from llmproxy.state.wire import LoadRow, PrefixEvent

LOAD_LIFETIME = 3.0
_MAX_PEERS = 1024
_REFRESH_INTERVAL = 0.25
_MAX_PENDING_BYTES = 16 * 2**20
_PENDING_LIFETIME = 60.0
_BYTES_PER_PENDING_EVENT = 200  # on top of its blocks

EndpointId = tuple[str, str]  # the names of its pool and its own


class _LoadReport(NamedTuple):
    rows: frozenset[LoadRow]
    sent_at: float


@dataclass(slots=True)
class _Sum:
    """What all peers have on one endpoint."""

    requests: int = 0
    tokens: int = 0
    of_workers: int = 0  # The part of `requests` that the other workers of this machine sent.


_NO_LOAD = _Sum()


class _Pending(NamedTuple):
    event: PrefixEvent
    received_at: float

    @property
    def size(self) -> int:
        return len(self.event.packed) + _BYTES_PER_PENDING_EVENT


class Peers:
    def __init__(self, member: str) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._replica = replica_of(member)
        self._reports: dict[str, _LoadReport] = {}  # by member
        self._sums: dict[EndpointId, _Sum] = {}
        self.places_left: set[EndpointId] = (
            set()
        )  # These count one more request, for a worker whose turn it is.
        self._endpoints_with_load: set[Endpoint] = set()
        # Events wait here for an endpoint that we have yet to discover or poll, as happens at every start.
        self._pending: dict[EndpointId, deque[_Pending]] = {}
        self._pending_bytes = 0
        self._fleet_changed = asyncio.Event()

    @property
    def members(self) -> Collection[str]:
        """The processes that have reported their load lately."""
        return self._reports.keys()

    @property
    def replicas(self) -> set[str]:
        """The other replicas among them. One with several workers counts once."""
        return {replica_of(member) for member in self._reports} - {self._replica}

    def watch(self, pool: Pool) -> None:
        pool.on_state.append(lambda *_: self._fleet_changed.set())

    def record_load(self, member: str, rows: Sequence[LoadRow], sent_at: float) -> None:
        """Replaces the member's earlier report. Only the endpoints whose rows differ are touched."""
        earlier = self._reports.get(member)
        if sent_at <= monotonic() - LOAD_LIFETIME or not (earlier or len(self._reports) < _MAX_PEERS):
            return
        report = self._reports[member] = _LoadReport(frozenset(rows), sent_at)
        self._replace_rows(member, earlier.rows if earlier else frozenset(), report.rows)

    def forget(self, member: str) -> None:
        if report := self._reports.pop(member, None):
            self._replace_rows(member, report.rows, frozenset())

    def _replace_rows(self, member: str, old: frozenset[LoadRow], new: frozenset[LoadRow]) -> None:
        is_worker = replica_of(member) == self._replica
        changed: dict[EndpointId, _Sum] = {}
        for sign, rows in ((-1, old - new), (1, new - old)):
            for pool, name, requests, tokens in rows:
                total = changed[pool, name] = self._sums.get((pool, name)) or _Sum()
                self._sums[pool, name] = total
                total.requests += sign * requests
                total.tokens += sign * tokens
                total.of_workers += sign * requests * is_worker
        for (pool, name), total in changed.items():
            if not (total.requests or total.tokens):
                del self._sums[pool, name]
            self._apply_load(pool, name)

    def leave_a_place_on(self, endpoints: set[EndpointId]) -> None:
        changed = endpoints ^ self.places_left
        self.places_left = endpoints
        for pool, name in changed:
            self._apply_load(pool, name)

    def _apply_load(self, pool_name: str, name: str) -> None:
        if (endpoint := self._find(pool_name, name)) is None:
            return
        total = self._sums.get((pool_name, name), _NO_LOAD)
        endpoint.set_peer_load(total.requests, total.tokens)
        self._endpoints_with_load.add(endpoint)
        if endpoint.rank is not None:
            return  # The cap is its server's, which has a row of its own.
        earlier = endpoint.worker_in_flight
        endpoint.worker_in_flight = total.of_workers + ((pool_name, name) in self.places_left)
        pool = self.pools[pool_name]
        if endpoint.worker_in_flight < earlier and (pool.max_in_flight or any(pool.held.values())):
            # Waiting requests try after the remaining messages, which may say that the room is taken again.
            asyncio.get_running_loop().call_soon(pool.released, endpoint)

    def _refresh_load(self) -> None:
        """Drops the reports that have expired, and follows endpoints that have come or were renamed."""
        cutoff = monotonic() - LOAD_LIFETIME
        for member in [member for member, report in self._reports.items() if report.sent_at <= cutoff]:
            self.forget(member)
        earlier = self._endpoints_with_load
        self._endpoints_with_load = set()
        for pool, name in self._sums.keys() | self.places_left:
            self._apply_load(pool, name)
        for endpoint in earlier - self._endpoints_with_load:
            endpoint.set_peer_load(0, 0)
            if endpoint.rank is None:
                endpoint.worker_in_flight = 0

    def apply_prefix_event(self, event: PrefixEvent) -> None:
        """An event never overtakes a pending one for its endpoint, so a withdrawal follows its send."""
        key = (event.pool, event.endpoint)
        if key not in self._pending and self._try_apply(event):
            return
        if self._pending_bytes < _MAX_PENDING_BYTES:
            pending = _Pending(event, monotonic())
            self._pending.setdefault(key, deque()).append(pending)
            self._pending_bytes += pending.size

    async def run(self) -> None:
        """Expires the load of replicas that fell silent, and brings new endpoints up to date."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REFRESH_INTERVAL):
                    await self._fleet_changed.wait()
            self._fleet_changed.clear()
            self._refresh_load()
            await self._apply_pending()

    async def _apply_pending(self) -> None:
        time_slice = TimeSlice()
        cutoff = monotonic() - _PENDING_LIFETIME
        for key, queue in list(self._pending.items()):
            while queue and (self._try_apply(queue[0].event) or queue[0].received_at < cutoff):
                self._pending_bytes -= queue.popleft().size
                await time_slice.yield_if_used_up()
            if not queue:
                del self._pending[key]

    def _find(self, pool: str, name: str) -> Endpoint | None:
        return self.pools[pool].find_engine(name) if pool in self.pools else None

    def _try_apply(self, event: PrefixEvent) -> bool:
        endpoint = self._find(event.pool, event.endpoint)
        # The size of a starting endpoint's cache is not known yet, so its index would evict wrongly.
        if not endpoint or endpoint.state is State.STARTING:
            return False
        pool = self.pools[event.pool]
        if event.parked:
            for block in event.blocks:
                endpoint.prefixes.park(block)
        elif event.withdrawn:
            pool.cache.record_peers_withdrawal(endpoint, event.blocks)
        elif blocks := event.blocks:
            pool.cache.record_peers_prompt(endpoint, blocks, monotonic())
        return True
