"""Sessions and response owners as keys in the store: saving them, and fetching those that a request names."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from time import monotonic

from llmproxy.state import wire
from llmproxy.state.sessions import Entry, Kind, Sessions
from llmproxy.state.store import Command, Store, StoreDown

Name = tuple[Kind, bytes]

_BATCH = 256
_REFILL_PAUSE = 0.005
_WRITE_DELAY = 5.0  # an entry reaches the store some time after it was written here
# The index, a sorted set by time of writing, lets the later of two writes win, and the oldest keys go when
# there are too many. An entry from the future, left by a clock that was set back, does not win.
_SAVE = """
local index, now, ttl, capacity = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local superseded = {}
for i = 4, #ARGV, 3 do
  local id, at = ARGV[i], tonumber(ARGV[i + 1])
  local held, left = tonumber(redis.call('ZSCORE', index, id)), math.ceil((at + ttl - now) / 1000)
  if held and held > at and held < now + 1e7 then
    superseded[#superseded + 1] = id
  elseif left > 0 then
    redis.call('SET', index .. ':' .. id, ARGV[i + 2], 'PX', string.format('%d', left))
    redis.call('ZADD', index, ARGV[i + 1], id)
  end
end
local ended = redis.call('ZCOUNT', index, '-inf', string.format('%.0f', now - ttl))
local excess = math.min(math.max(redis.call('ZCARD', index) - capacity, ended), 512)
if excess > 0 then
  local oldest = redis.call('ZPOPMIN', index, excess)
  for i = 1, #oldest, 2 do redis.call('DEL', index .. ':' .. oldest[i]) end
end
redis.call('PEXPIRE', index, string.format('%d', math.ceil(ttl / 1000)))
return superseded
"""


class Archive:
    def __init__(self, store: Store, sessions: Sessions) -> None:
        self._store, self._sessions = store, sessions
        self.ignored = 0
        self._doubtful_since = math.inf
        self._wanted: set[Name] = set()
        self._asked, self._fetched, self._out_of_step = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def saving(self, entries: Sequence[Entry]) -> list[Command]:
        """A command for each kind among the entries. Its reply: the ids that the store has later."""
        store, by_kind = self._store, dict[Kind, list[str | bytes | int]]()
        for entry in entries:
            at = store.to_store_time(entry.written)
            by_kind.setdefault(entry.kind, []).extend((entry.key.hex(), at, wire.write_value(entry, at)))
        now, maps = store.to_store_time(monotonic()), self._sessions.maps
        return [
            ("EVAL", _SAVE, 1, store.key(kind), now, int(maps[kind].ttl * 1e6), maps[kind].capacity, *rows)
            for kind, rows in by_kind.items()
        ]

    async def fetch(self, names: Sequence[Name]) -> None:
        """Returns when the store has answered or failed. Concurrent callers share a round trip."""
        self._wanted.update(names)
        self._asked.set()
        await self._fetched.wait()

    async def fetch_forever(self) -> None:
        while True:
            await self._asked.wait()
            self._asked.clear()
            names, fetched = list(self._wanted), self._fetched
            self._wanted, self._fetched = set(), asyncio.Event()
            try:
                with suppress(StoreDown):
                    await self._read(names)
            finally:
                fetched.set()

    async def _read(self, names: Sequence[Name]) -> None:
        if not names:
            return
        [values] = await self._store.run(("MGET", *(self._store.key(f"{k}:{key.hex()}") for k, key in names)))
        for (kind, key), value in zip(names, values, strict=True):
            if value is not None:
                try:
                    self._sessions.merge(wire.read_value(kind, key, value, self._store))
                except ValueError:
                    self.ignored += 1

    def reconcile(self, since: float = -math.inf) -> None:
        """Has our entries compared with the store's, in the background. On both sides the later one stays."""
        self._doubtful_since = min(self._doubtful_since, since - _WRITE_DELAY)
        self._out_of_step.set()

    async def reconcile_forever(self) -> None:
        while True:
            await self._out_of_step.wait()
            await self._store.until_up()
            self._out_of_step.clear()
            since, self._doubtful_since = self._doubtful_since, math.inf
            for kind, entries in self._sessions.maps.items():
                keys = entries.walk()
                while batch := list(islice(keys, _BATCH)):
                    if doubtful := [key for key in batch if entries.written(key) >= since]:
                        await self._reconcile(kind, doubtful)
                    await asyncio.sleep(_REFILL_PAUSE)

    async def _reconcile(self, kind: Kind, keys: list[bytes]) -> None:
        held = self._sessions.maps[kind]
        while True:
            await self._store.until_up()
            now = monotonic()
            entries = [
                Entry(kind, key, value, held.written(key)) for key in keys if (value := held.get(key, now))
            ]
            with suppress(StoreDown):
                for superseded in await self._store.run(*self.saving(entries)):
                    await self._read([(kind, bytes.fromhex(key.decode())) for key in superseded])
                return
