"""Applies the other replicas' load and prefix events to our own view of the fleet."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import NamedTuple

from llmproxy.cluster.wire import LoadRow, PrefixEvent
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.waiting import TimeSlice, move_on_after

_REFRESH_INTERVAL = 0.25
_MAX_PENDING_BYTES = 16 * 2**20
_PENDING_LIFETIME = 60.0
_BYTES_PER_PENDING_EVENT = 200  # on top of its blocks

EndpointId = tuple[str, str]  # the names of its pool and its own


class _Load(NamedTuple):
    requests: int = 0
    tokens: int = 0


class _Pending(NamedTuple):
    event: PrefixEvent
    received_at: float

    @property
    def size(self) -> int:
        return len(self.event.packed) + _BYTES_PER_PENDING_EVENT


class Peers:
    """The other replicas' part in each endpoint's load and prefix index."""

    def __init__(self) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._reports: dict[str, frozenset[LoadRow]] = {}  # by replica
        self._totals: dict[EndpointId, _Load] = {}  # over all reports
        self._endpoints_with_load: set[Endpoint] = set()
        # Events wait here for an endpoint that we have yet to discover or poll, as happens at every start.
        self._pending: dict[EndpointId, deque[_Pending]] = {}
        self._pending_bytes = 0
        self._fleet_changed = asyncio.Event()

    def watch(self, pool: Pool) -> None:
        pool.on_state.append(lambda *_: self._fleet_changed.set())

    def record_load(self, replica: str, rows: Sequence[LoadRow]) -> None:
        """Replaces the replica's earlier report. Only the endpoints whose rows differ are touched."""
        old = self._reports.get(replica, frozenset())
        new = self._reports[replica] = frozenset(rows)
        for sign, changed in ((-1, old - new), (1, new - old)):
            for pool, name, requests, tokens in changed:
                total = self._totals.pop((pool, name), _Load())
                total = _Load(total.requests + sign * requests, total.tokens + sign * tokens)
                if any(total):
                    self._totals[pool, name] = total
        for pool, name, *_ in old ^ new:
            self._apply_load(pool, name)

    def forget_load(self, replica: str) -> None:
        self.record_load(replica, ())
        del self._reports[replica]

    def _apply_load(self, pool: str, name: str) -> None:
        if endpoint := self._find(pool, name):
            endpoint.set_peer_load(*self._totals.get((pool, name), _Load()))
            self._endpoints_with_load.add(endpoint)

    def _refresh_load(self) -> None:
        earlier = self._endpoints_with_load
        self._endpoints_with_load = set()
        for pool, name in self._totals:
            self._apply_load(pool, name)
        for endpoint in earlier - self._endpoints_with_load:
            endpoint.set_peer_load(0, 0)

    def apply_prefix_event(self, event: PrefixEvent) -> None:
        """An event never overtakes a pending one for its endpoint, so a withdrawal follows its send."""
        key = (event.pool, event.endpoint)
        if key not in self._pending and self._try_apply(event):
            return
        if self._pending_bytes < _MAX_PENDING_BYTES:
            pending = _Pending(event, monotonic())
            self._pending.setdefault(key, deque()).append(pending)
            self._pending_bytes += pending.size

    async def follow_fleet_forever(self) -> None:
        """Brings endpoints that have come or were renamed up to date."""
        while True:
            async with move_on_after(_REFRESH_INTERVAL):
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
