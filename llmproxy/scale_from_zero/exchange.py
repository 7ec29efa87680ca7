"""Carries the heartbeats of an election: through the store between replicas, or between workers on their bus.

A process sends its heartbeat and then reads the others', so of any two at least one sees the other.
"""

from time import monotonic
from typing import NamedTuple, Protocol

from llmproxy.scale_from_zero.heartbeat import Heartbeat
from llmproxy.state.bus import Message
from llmproxy.state.local_bus import LocalBus
from llmproxy.state.store import Store
from llmproxy.state.topics import SCALING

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


class Received(NamedTuple):
    member: str
    age: float
    heartbeat: bytes


class Exchange(Protocol):
    member: str
    # All members are heard from before the first request, and no heartbeat is ever lost.
    is_reliable: bool

    @property
    def up(self) -> bool: ...

    def to_shared_time(self, moment: float) -> int: ...

    async def swap(self, heartbeat: bytes, sent_at: float, ttl: float) -> list[Received]:
        """Gives each member's latest heartbeat that is younger than `ttl`, ours too. Raises BusDown."""


class StoreExchange:
    is_reliable = False

    def __init__(self, store: Store) -> None:
        self._store = store
        self.member = store.replica_id
        self.to_shared_time = store.to_shared_time

    @property
    def up(self) -> bool:
        return self._store.up

    async def swap(self, heartbeat: bytes, sent_at: float, ttl: float) -> list[Received]:
        store = self._store
        # We date it ourselves. A frozen store runs the command when it thaws, and it must not look new then.
        dated = b"%d %b" % (store.to_shared_time(sent_at) // 1000, heartbeat)
        ttl_ms = int(ttl * 1000)
        [stored] = await store.run(
            ("EVAL", _EXCHANGE_SCRIPT, 1, store.key("scaling"), self.member, dated, ttl_ms)
        )
        return [Received(name.decode(errors="replace"), age_ms / 1000, data) for name, age_ms, data in stored]


class WorkerExchange:
    is_reliable = True
    up = True

    def __init__(self, bus: LocalBus) -> None:
        self._bus = bus
        self.member = bus.member
        self.to_shared_time = bus.to_shared_time
        self._latest: dict[str, tuple[float, bytes]] = {}  # by worker, with the moment of its sending
        self._subscription = bus.follow([SCALING], self._receive)

    async def swap(self, heartbeat: bytes, sent_at: float, ttl: float) -> list[Received]:
        await self._subscription.caught_up.wait()
        await self._bus.publish((SCALING, _dated(self._bus, heartbeat, sent_at)))
        now = monotonic()
        self._latest = {name: each for name, each in self._latest.items() if now - each[0] < ttl}
        return [Received(name, now - at, data) for name, (at, data) in self._latest.items()]

    def _receive(self, message: Message) -> None:
        milliseconds, _, heartbeat = message.data.partition(b" ")
        sent_at = self._bus.to_local_time(int(milliseconds) * 1000)
        self._latest[message.sender] = (sent_at, heartbeat)


def resign_for(bus: LocalBus, worker: str) -> None:
    """Sends a dead worker's last heartbeat, so that the next one leads at once."""
    heartbeat = Heartbeat(v=1, since=0, pools={}).model_dump_json().encode()
    bus.send(SCALING, _dated(bus, heartbeat, monotonic()), sender=worker)


def _dated(bus: LocalBus, heartbeat: bytes, sent_at: float) -> bytes:
    return b"%d %b" % (bus.to_shared_time(sent_at) // 1000, heartbeat)
