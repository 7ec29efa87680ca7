"""Sends the outbox to the store: at once when the replica is idle, and in batches when it is busy."""

import asyncio
from contextlib import suppress
from time import monotonic

from llmproxy.state import wire
from llmproxy.state.outbox import Outbox
from llmproxy.state.persistence import Persistence
from llmproxy.state.store import Command, Store, StoreDown

MAX_EVENT_STREAM_BYTES = 8 * 2**20
_MAX_LOAD_MESSAGES = 256
_LOAD_STREAM_TTL = 60
# Our load is sent at least this often, so that the other replicas know that we are alive.
_HEARTBEAT = 1.0
# This wait after each send lets changes gather. A message holds all of our load, so it grows with the fleet.
_BATCH_DELAY = 0.004
_BATCH_DELAY_PER_ROW = 50e-6
_MAX_BATCH_DELAY = 0.04
# No callback tells when a prefill ends, so the load is polled while one runs.
_PREFILL_POLL_INTERVAL = 0.01
# Appends a message, and trims the stream to a number of bytes. The store itself can only cap a stream by
# count, and one message may be a thousand times the size of another.
_APPEND_SCRIPT = """
local stream = KEYS[1]
local counter = KEYS[2]
if redis.call('EXISTS', stream) == 0 then redis.call('DEL', counter) end
redis.call('XADD', stream, '*', 'from', ARGV[1], 'data', ARGV[2])
local size = redis.call('INCRBY', counter, #ARGV[2])
local length = redis.call('XLEN', stream)
while size > tonumber(ARGV[3]) and length > 1 do
  local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][2]
  size = redis.call('DECRBY', counter, #oldest[#oldest])
  length = length - 1
  redis.call('XTRIM', stream, 'MAXLEN', length)
end
redis.call('EXPIRE', stream, 3600)
redis.call('EXPIRE', counter, 3600)
"""


class Publisher:
    def __init__(self, store: Store, outbox: Outbox, persistence: Persistence) -> None:
        self._store = store
        self._outbox = outbox
        self._persistence = persistence
        self._last_load: list[wire.LoadRow] = []
        self._heartbeat_due_at = 0.0

    async def run(self) -> None:
        while True:
            if not self._store.up:
                await self._wait_for_store()
            self._outbox.changed.clear()
            with suppress(StoreDown):
                await self._send()
            # A backlog is sent without delay. New changes wait for the next batch.
            has_backlog = len(self._outbox) > 0 and not self._outbox.changed.is_set()
            if not has_backlog:
                await self._wait_for_next_batch()

    async def leave(self) -> None:
        """Tells the other replicas to forget our load, and sends what is left in the outbox."""
        with suppress(StoreDown):
            while self._store.up:
                await self._send(leaving=True)
                if not self._outbox:
                    return

    async def _wait_for_store(self) -> None:
        while not self._store.up:
            self._outbox.forget_idle_endpoints()  # Otherwise it would grow for as long as the outage lasts.
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT):
                    await self._store.until_up()
        self._heartbeat_due_at = 0

    async def _wait_for_next_batch(self) -> None:
        await asyncio.sleep(min(_BATCH_DELAY + _BATCH_DELAY_PER_ROW * len(self._last_load), _MAX_BATCH_DELAY))
        is_prefilling = any(uncached_tokens for *_, uncached_tokens in self._last_load)
        timeout = _PREFILL_POLL_INTERVAL if is_prefilling else max(self._heartbeat_due_at - monotonic(), 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._outbox.changed.wait()

    async def _send(self, leaving: bool = False) -> None:
        now = monotonic()
        entries, prefix_events = self._outbox.take_batch()
        commands = self._persistence.save_commands(entries)
        if entries or prefix_events:
            commands.append(self._events_command(wire.write_events(entries, prefix_events, self._store)))
        load = self._outbox.load(now)
        if load != self._last_load or now >= self._heartbeat_due_at or leaving:
            self._last_load = load
            self._heartbeat_due_at = now + _HEARTBEAT
            commands += self._load_commands(wire.write_load(load, self._store.to_shared_time(now), leaving))
        try:
            if commands:
                await self._store.run(*commands)
        except (StoreDown, asyncio.CancelledError):
            # The commands may have run. An entry is safe to repeat, but a prompt would be counted twice.
            self._outbox.put_back(entries)
            raise

    def _events_command(self, message: bytes) -> Command:
        keys = (self._store.key("events"), self._store.key("events:size"))
        return ("EVAL", _APPEND_SCRIPT, 2, *keys, self._store.replica_id, message, MAX_EVENT_STREAM_BYTES)

    def _load_commands(self, message: bytes) -> list[Command]:
        stream = self._store.key("load")
        sender = self._store.replica_id
        return [
            ("XADD", stream, "MAXLEN", "~", _MAX_LOAD_MESSAGES, "*", "from", sender, "data", message),
            ("EXPIRE", stream, _LOAD_STREAM_TTL),
        ]
