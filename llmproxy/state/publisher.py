"""Sends the outbox to the store: at once when idle, in batches when busy."""

import asyncio
from contextlib import suppress
from time import monotonic

from llmproxy.state import wire
from llmproxy.state.archive import Archive
from llmproxy.state.outbox import Outbox
from llmproxy.state.store import Command, Store, StoreDown

EVENT_BYTES = 8 * 2**20
_LOAD_MESSAGES = 256
_HEARTBEAT = 1.0
_PAUSE = 0.004
# A message holds all of our load, so a large fleet's is sent less often.
_PAUSE_A_ROW, _LONGEST_PAUSE = 50e-6, 0.04
# A prefill ends with no callback, so it is looked for.
_PREFILL_POLL = 0.01
# Streams can only be capped by count, and one message may be a thousand times the size of another.
_APPEND = """
local stream, counter = KEYS[1], KEYS[2]
if redis.call('EXISTS', stream) == 0 then redis.call('DEL', counter) end
redis.call('XADD', stream, '*', 'from', ARGV[1], 'data', ARGV[2])
local size, length = redis.call('INCRBY', counter, #ARGV[2]), redis.call('XLEN', stream)
while size > tonumber(ARGV[3]) and length > 1 do
  local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1][2]
  size, length = redis.call('DECRBY', counter, #oldest[#oldest]), length - 1
  redis.call('XTRIM', stream, 'MAXLEN', length)
end
redis.call('EXPIRE', stream, 3600)
redis.call('EXPIRE', counter, 3600)
"""


class Publisher:
    def __init__(self, store: Store, outbox: Outbox, archive: Archive) -> None:
        self._store, self._outbox, self._archive = store, outbox, archive
        self._load: list[wire.LoadRow] = []  # as last sent
        self._heartbeat_due = 0.0

    async def run(self) -> None:
        outbox, loop = self._outbox, asyncio.get_running_loop()
        while True:
            if not self._store.up:
                await self._wait_for_store()
            outbox.changed.clear()
            with suppress(StoreDown):
                await self._send()
            if outbox and not outbox.changed.is_set():
                continue  # a backlog
            await asyncio.sleep(min(_PAUSE + _PAUSE_A_ROW * len(self._load), _LONGEST_PAUSE))
            prefilling = any(tokens for *_, tokens in self._load)
            timer = loop.call_later(
                _PREFILL_POLL if prefilling else max(self._heartbeat_due - monotonic(), 0), outbox.changed.set
            )
            try:
                await outbox.changed.wait()
            finally:
                timer.cancel()

    async def leave(self) -> None:
        """Takes our load off the peers, and sends what is left."""
        with suppress(StoreDown):
            while self._store.up:
                await self._send(leaving=True)
                if not self._outbox:
                    return

    async def _wait_for_store(self) -> None:
        while not self._store.up:
            self._outbox.load(monotonic())  # lets go of the endpoints that are idle again
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT):
                    await self._store.until_up()
        self._heartbeat_due = 0

    async def _send(self, leaving: bool = False) -> None:
        store, now = self._store, monotonic()
        entries, prompts = self._outbox.take()
        commands = self._archive.saving(entries)
        if entries or prompts:
            keys, message = (
                (store.key("events"), store.key("events:size")),
                wire.write_events(entries, prompts, store),
            )
            commands.append(("EVAL", _APPEND, 2, *keys, store.replica_id, message, EVENT_BYTES))
        load = self._outbox.load(now)
        if load != self._load or now >= self._heartbeat_due or leaving:
            self._load, self._heartbeat_due = load, now + _HEARTBEAT
            commands += self._announcing(wire.write_load(load, store.to_store_time(now), leaving))
        try:
            if commands:
                await store.run(*commands)
        except (StoreDown, asyncio.CancelledError):
            self._outbox.put_back(entries)
            raise

    def _announcing(self, message: bytes) -> list[Command]:
        key, sender = self._store.key("load"), self._store.replica_id
        return [
            ("XADD", key, "MAXLEN", "~", _LOAD_MESSAGES, "*", "from", sender, "data", message),
            ("EXPIRE", key, 60),
        ]
