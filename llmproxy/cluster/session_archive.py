"""Keeps sessions and response owners as keys in the store, so that they outlive every replica.

It saves changed entries, fetches those that a request names, and repairs the keys after a fault.
"""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from time import monotonic

from llmproxy.cluster import wire
from llmproxy.cluster.members import Members
from llmproxy.cluster.store import Command, Store, StoreDown
from llmproxy.sessions import Entry, EntryId, Kind, Sessions
from llmproxy.tasks import Tasks
from llmproxy.waiting import Backoff, move_on_after

# This is about how long a busy replica keeps a change before it sends it.
_FIRST_RETRY_DELAY = 0.005
_RECONCILE_BATCH = 256
_RECONCILE_PAUSE = 0.005
# An entry may reach the store this long after it was written here.
_WRITE_DELAY = 5.0
# Saves entries of one kind, given as (id, time, value), and returns the ids whose stored value is newer.
# The index is a sorted set by time of writing. It lets the last write win, and finds the oldest keys when
# there are too many. A stored entry from over 10 s in the future was left by a clock that has since been
# set back, and does not win.
_SAVE_SCRIPT = """
local index = KEYS[1]
local now = tonumber(ARGV[1])
local ttl = tonumber(ARGV[2])
local capacity = tonumber(ARGV[3])
local superseded = {}
for i = 4, #ARGV, 3 do
  local id = ARGV[i]
  local written_at = tonumber(ARGV[i + 1])
  local stored_at = tonumber(redis.call('ZSCORE', index, id))
  local ms_left = math.ceil((written_at + ttl - now) / 1000)
  if stored_at and stored_at > written_at and stored_at < now + 1e7 then
    superseded[#superseded + 1] = id
  elseif ms_left > 0 then
    redis.call('SET', index .. ':' .. id, ARGV[i + 2], 'PX', string.format('%d', ms_left))
    redis.call('ZADD', index, ARGV[i + 1], id)
  end
end
local expired = redis.call('ZCOUNT', index, '-inf', string.format('%.0f', now - ttl))
local excess = math.min(math.max(redis.call('ZCARD', index) - capacity, expired), 512)
if excess > 0 then
  local oldest = redis.call('ZPOPMIN', index, excess)
  for i = 1, #oldest, 2 do redis.call('DEL', index .. ':' .. oldest[i]) end
end
redis.call('PEXPIRE', index, string.format('%d', math.ceil(ttl / 1000)))
return superseded
"""


class SessionArchive:
    """The store's copy of the sessions. A request waits for it for at most `timeout`."""

    def __init__(self, store: Store, members: Members, sessions: Sessions, timeout: float) -> None:
        self._store = store
        self._sessions = sessions
        self._members = members
        self._timeout = timeout
        self._to_fetch: set[EntryId] = set()
        self._fetch_due = asyncio.Event()
        self._fetch_done = asyncio.Event()  # It belongs to the batch that `_to_fetch` is collecting.
        self._reconcile_due = asyncio.Event()
        self._reconcile_since = math.inf
        store.on_data_loss.append(self.reconcile)
        store.on_reconnect.append(self.reconcile)

    def start(self, tasks: Tasks) -> None:
        tasks.keep_running(self._fetch_forever)
        tasks.keep_running(self._reconcile_forever)

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        """Fetches what we lack, and retries a miss, since a follow-up can overtake the last turn's write.

        An unknown session is most often just new, so it gets one retry, and none without other replicas.
        An unknown response would fail the request, so it is retried until the time-out.
        """
        missing = self._sessions.missing
        if not (self._store.up and missing(session, response)):
            return
        async with move_on_after(self._timeout):
            await self._fetch(missing(session, response))
            if not self._members:
                session = None
            backoff = Backoff(_FIRST_RETRY_DELAY, self._timeout)
            while self._store.up and missing(session, response):
                await backoff.sleep()
                await self._fetch(missing(session, response))
                session = None

    def save_commands(self, entries: Sequence[Entry]) -> list[Command]:
        """Gives a command for each kind among the entries. Its reply lists the ids that were superseded."""
        store = self._store
        rows_by_kind: dict[Kind, list[str | bytes | int]] = {}
        for entry in entries:
            at = store.to_shared_time(entry.written)
            rows_by_kind.setdefault(entry.kind, []).extend((entry.key.hex(), at, wire.write_value(entry, at)))
        commands: list[Command] = []
        for kind, rows in rows_by_kind.items():
            local = self._sessions.maps[kind]
            now = store.to_shared_time(monotonic())
            ttl = int(local.ttl * 1e6)
            commands.append(("EVAL", _SAVE_SCRIPT, 1, store.key(kind), now, ttl, local.capacity, *rows))
        return commands

    async def _fetch(self, ids: Sequence[EntryId]) -> None:
        """Merges these entries into the sessions, if the store has them and answers.

        Concurrent callers share a round trip.
        """
        if ids:
            self._to_fetch.update(ids)
            self._fetch_due.set()
            await self._fetch_done.wait()

    async def _fetch_forever(self) -> None:
        while True:
            await self._fetch_due.wait()
            self._fetch_due.clear()
            ids = list(self._to_fetch)
            done = self._fetch_done
            # Callers that come during this round trip join the next batch.
            self._to_fetch = set()
            self._fetch_done = asyncio.Event()
            try:
                with suppress(StoreDown):
                    await self._read(ids)
            finally:
                done.set()

    def reconcile(self, since: float = -math.inf) -> None:
        """Compares our entries written after `since` with the store's, in the background.

        Both sides end up with the newer of the two.
        """
        self._reconcile_since = min(self._reconcile_since, since - _WRITE_DELAY)
        self._reconcile_due.set()

    async def _reconcile_forever(self) -> None:
        while True:
            await self._reconcile_due.wait()
            await self._store.until_up()
            self._reconcile_due.clear()
            since = self._reconcile_since
            self._reconcile_since = math.inf
            for kind, local in self._sessions.maps.items():
                keys = local.walk()
                while batch := list(islice(keys, _RECONCILE_BATCH)):
                    if recent := [key for key in batch if local.written(key) >= since]:
                        await self._reconcile_batch(kind, recent)
                    await asyncio.sleep(_RECONCILE_PAUSE)

    async def _reconcile_batch(self, kind: Kind, keys: list[bytes]) -> None:
        """Tries until the store has answered."""
        local = self._sessions.maps[kind]
        while True:
            await self._store.until_up()
            now = monotonic()
            entries = [
                Entry(kind, key, value, local.written(key)) for key in keys if (value := local.get(key, now))
            ]
            with suppress(StoreDown):
                for superseded in await self._store.run(*self.save_commands(entries)):
                    await self._read([(kind, bytes.fromhex(key.decode())) for key in superseded])
                return

    async def _read(self, ids: Sequence[EntryId]) -> None:
        if not ids:
            return
        store_keys = [self._store.key(f"{kind}:{key.hex()}") for kind, key in ids]
        [values] = await self._store.run(("MGET", *store_keys))
        for (kind, key), value in zip(ids, values, strict=True):
            if value is not None:
                with self._store.ignoring_unreadable():
                    self._sessions.merge(wire.read_value(kind, key, value, self._store))
