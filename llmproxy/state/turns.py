"""Makes the workers take turns at an endpoint that is at `max_in_flight`.

A worker is the first to know that a request of its own has ended, so it would always refill that place from
its own queue, and the other queues would starve. So a worker with waiting requests says since when it has
found each endpoint full, and the others leave the last place there to whoever has waited the longest.
"""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

import orjson

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.state.bus import Message, Topic
from llmproxy.state.machine import Machine
from llmproxy.state.peers import EndpointId, Peers

_TURNS = Topic("turns", is_batched=True, is_snapshot=True)
_INTERVAL = 0.02
_INTERVAL_PER_ENDPOINT = 0.0005
_IDLE_INTERVAL = 0.1  # while no request waits
_REPEAT_INTERVAL = 0.5
_LIFETIME = 2.0

_Waits = dict[EndpointId, float]  # since when


class _Heard(NamedTuple):
    waits: _Waits
    at: float


class Turns:
    def __init__(self, machine: Machine, peers: Peers, waiting: Mapping[Pool, int]) -> None:
        """`waiting` has the number of requests in each pool's queue."""
        self._bus = machine.bus
        self._peers = peers
        self._waiting = waiting
        self._own: _Waits = {}
        self._sent = _Heard({}, 0.0)
        self._others: dict[str, _Heard] = {}  # by worker
        self._bus.follow([_TURNS], self._receive)
        machine.group.on_leave.append(lambda worker: self._record(worker, {}))

    def watch(self, pool: Pool) -> None:
        pool.cache.on_prompt.append(lambda endpoint, _: self._took_turn(pool, endpoint))

    async def run(self) -> None:
        while True:
            if self._waiting:
                self._bus.hurry()
            capped = [pool for pool in self._peers.pools.values() if pool.max_in_flight]
            now = monotonic()
            full = (
                (pool.name, endpoint.name)
                for pool in capped
                if self._waiting.get(pool)
                for endpoint in pool.endpoints
                if endpoint.full
            )
            self._own = {name: self._own.get(name, now) for name in full}
            if self._own != self._sent.waits or (self._own and now > self._sent.at + _REPEAT_INTERVAL):
                self._sent = _Heard(dict(self._own), now)
                self._bus.send(_TURNS, orjson.dumps(list(self._own.items())))
            self._others = {name: each for name, each in self._others.items() if each.at > now - _LIFETIME}
            self._give_way()
            interval = max(_INTERVAL, len(self._own) * _INTERVAL_PER_ENDPOINT)
            await asyncio.sleep(interval if self._waiting else _IDLE_INTERVAL)

    def _took_turn(self, pool: Pool, endpoint: Endpoint) -> None:
        name = (pool.name, endpoint.name)
        if name in self._own:
            self._own[name] = monotonic()
            if any(name in other.waits for other in self._others.values()):
                self._peers.leave_a_place_on(self._peers.places_left | {name})

    def _receive(self, message: Message) -> None:
        if message.sender != self._bus.member and not message.is_history:
            waits = {(pool, endpoint): since for (pool, endpoint), since in orjson.loads(message.data)}
            self._record(message.sender, waits)

    def _record(self, worker: str, waits: _Waits) -> None:
        self._others[worker] = _Heard(waits, monotonic())
        self._give_way()

    def _give_way(self) -> None:
        now = monotonic()
        self._peers.leave_a_place_on(
            {
                name
                for other in self._others.values()
                for name, since in other.waits.items()
                if since < self._own.get(name, now)
            }
        )
