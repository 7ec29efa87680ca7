"""Applies the other replicas' load and prefix events to our own view of the fleet."""

import asyncio
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.state.timeslice import TimeSlice
from llmproxy.state.wire import LoadRow, PrefixEvent

LOAD_LIFETIME = 3.0
_MAX_PEERS = 1024
_REFRESH_INTERVAL = 0.25
_MAX_PENDING_BYTES = 16 * 2**20
_PENDING_LIFETIME = 60.0
_BYTES_PER_PENDING_EVENT = 200  # on top of its blocks


class _LoadReport(NamedTuple):
    rows: Sequence[LoadRow]
    sent_at: float


class _Pending(NamedTuple):
    event: PrefixEvent
    received_at: float

    @property
    def size(self) -> int:
        return len(self.event.packed) + _BYTES_PER_PENDING_EVENT


class Peers:
    def __init__(self) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._reports: dict[bytes, _LoadReport] = {}  # by replica
        self._endpoints_with_load: set[Endpoint] = set()
        # Events wait here for an endpoint that we have yet to discover or poll, as happens at every start.
        self._pending: dict[tuple[str, str], deque[_Pending]] = {}  # by pool and endpoint
        self._pending_bytes = 0
        self._fleet_changed = asyncio.Event()

    def __len__(self) -> int:
        """Gives the number of other replicas that have reported their load lately."""
        return len(self._reports)

    def watch(self, pool: Pool) -> None:
        pool.on_state.append(lambda *_: self._fleet_changed.set())

    def record_load(self, replica: bytes, rows: Sequence[LoadRow], sent_at: float) -> None:
        """Replaces the replica's earlier report. The endpoints see it at the next `apply_load`."""
        if replica in self._reports or len(self._reports) < _MAX_PEERS:
            self._reports[replica] = _LoadReport(rows, sent_at)

    def forget(self, replica: bytes) -> None:
        self._reports.pop(replica, None)

    def apply_load(self) -> None:
        """Drops the reports that have expired, and gives each endpoint the sum of the others."""
        cutoff = monotonic() - LOAD_LIFETIME
        self._reports = {peer: report for peer, report in self._reports.items() if report.sent_at > cutoff}
        requests: Counter[Endpoint] = Counter()
        tokens: Counter[Endpoint] = Counter()
        for report in self._reports.values():
            for pool, name, in_flight, uncached_tokens in report.rows:
                if endpoint := self._find(pool, name):
                    requests[endpoint] += in_flight
                    tokens[endpoint] += uncached_tokens
        # An endpoint that no report names any more goes back to zero.
        for endpoint in self._endpoints_with_load.union(requests):
            endpoint.set_peer_load(requests[endpoint], tokens[endpoint])
        self._endpoints_with_load = set(requests)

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
            self.apply_load()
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
        if event.withdrawn:
            endpoint.prefixes.forget(event.blocks)
        elif blocks := event.blocks:
            pool.cache.record_peers_prompt(endpoint, blocks, monotonic())
        return True
