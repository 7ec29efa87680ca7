"""What the other replicas have told us, applied to our fleet."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.state.wire import LoadRow, PrefixEvent

LOAD_LIFETIME = 3.0
_MAX_PEERS = 1024
_TICK = 0.25
_SLICE = 0.002
_PARKED_BYTES, _PARKED_OVERHEAD, _PARKED_LIFETIME = 16 * 2**20, 200, 60.0

_Name = tuple[str, str]  # pool and endpoint


class Turns:
    """Lets requests in between the slices of a long job."""

    def __init__(self) -> None:
        self._ends = monotonic() + _SLICE

    async def give_way(self) -> None:
        if monotonic() > self._ends:
            await asyncio.sleep(0)
            self._ends = monotonic() + _SLICE


class _Report(NamedTuple):
    rows: Sequence[LoadRow]
    at: float


class Peers:
    def __init__(self) -> None:
        self.pools: Mapping[str, Pool] = {}
        self._reports: dict[bytes, _Report] = {}
        self._loaded: set[Endpoint] = set()
        # Prompts for endpoints that we have yet to discover or poll, as at every start; with when they came.
        self._parked: dict[_Name, deque[tuple[float, PrefixEvent]]] = {}
        self._parked_bytes = 0
        self._fleet_changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._reports)

    def watch(self, pool: Pool) -> None:
        pool.on_state.append(lambda *_: self._fleet_changed.set())

    def report(self, replica: bytes, rows: Sequence[LoadRow], at: float) -> None:
        if replica in self._reports or len(self._reports) < _MAX_PEERS:
            self._reports[replica] = _Report(rows, at)

    def forget(self, replica: bytes) -> None:
        self._reports.pop(replica, None)

    def apply_load(self) -> None:
        oldest = monotonic() - LOAD_LIFETIME
        self._reports = {replica: report for replica, report in self._reports.items() if report.at > oldest}
        sums: dict[Endpoint, tuple[int, int]] = {}
        for report in self._reports.values():
            for pool, name, requests, tokens in report.rows:
                if endpoint := self._find(pool, name):
                    earlier = sums.get(endpoint, (0, 0))
                    sums[endpoint] = earlier[0] + requests, earlier[1] + tokens
        for endpoint in self._loaded.difference(sums):
            endpoint.set_peer_load(0, 0)
        for endpoint, load in sums.items():
            endpoint.set_peer_load(*load)
        self._loaded = set(sums)

    def sent(self, prompt: PrefixEvent) -> None:
        name = prompt.pool, prompt.endpoint
        if name not in self._parked and self._touch(prompt):
            return
        if self._parked_bytes < _PARKED_BYTES:
            self._parked.setdefault(name, deque()).append((monotonic(), prompt))
            self._parked_bytes += len(prompt.packed) + _PARKED_OVERHEAD

    async def run(self) -> None:
        """Ends the load of replicas that fell silent, and brings new endpoints up to date."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK):
                    await self._fleet_changed.wait()
            self._fleet_changed.clear()
            self.apply_load()
            await self._unpark()

    async def _unpark(self) -> None:
        turns, oldest = Turns(), monotonic() - _PARKED_LIFETIME
        for name, parked in list(self._parked.items()):
            while parked and (self._touch(parked[0][1]) or parked[0][0] < oldest):
                self._parked_bytes -= len(parked.popleft()[1].packed) + _PARKED_OVERHEAD
                await turns.give_way()
            if not parked:
                del self._parked[name]

    def _find(self, pool: str, name: str) -> Endpoint | None:
        return self.pools[pool].by_name.get(name) if pool in self.pools else None

    def _touch(self, prompt: PrefixEvent) -> bool:
        endpoint = self._find(prompt.pool, prompt.endpoint)
        if not endpoint or endpoint.state is State.STARTING:  # its cache's size is not known yet
            return False
        pool = self.pools[prompt.pool]
        if prompt.withdrawn:
            endpoint.prefixes.forget(prompt.blocks, keep=0)
        elif deepest := endpoint.prefixes.touch(prompt.blocks, pool.cache_size(endpoint)):
            pool.popularity.count(deepest, monotonic())
        return True
