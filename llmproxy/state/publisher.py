"""Sends the outbox to the store: at once when the replica is idle, and in batches when it is busy."""

import asyncio
from contextlib import suppress
from time import monotonic

from llmproxy.state import wire
from llmproxy.state.outbox import Outbox
from llmproxy.state.persistence import Persistence
from llmproxy.state.store import StoreDown
from llmproxy.state.store_bus import StoreBus
from llmproxy.state.topics import EVENTS, LOAD

# Our load is sent at least this often, so that the other replicas know that we are alive.
_HEARTBEAT = 1.0
# This wait after each send lets changes gather. A message holds all of our load, so it grows with the fleet.
_BATCH_DELAY = 0.004
_BATCH_DELAY_PER_ROW = 50e-6
_MAX_BATCH_DELAY = 0.04
# No callback tells when a prefill ends, so the load is polled while one runs.
_PREFILL_POLL_INTERVAL = 0.01


class Publisher:
    def __init__(self, bus: StoreBus, persistence: Persistence) -> None:
        self._bus = bus
        self._changed = asyncio.Event()
        self.outbox = Outbox(on_change=self._changed.set, on_overflow=persistence.reconcile)
        self._persistence = persistence
        self._last_load: list[wire.LoadRow] = []
        self._heartbeat_due_at = 0.0

    async def run(self) -> None:
        while True:
            if not self._bus.up:
                await self._wait_for_store()
            self._changed.clear()
            with suppress(StoreDown):
                await self._send()
            # A backlog is sent without delay. New changes wait for the next batch.
            has_backlog = len(self.outbox) > 0 and not self._changed.is_set()
            if not has_backlog:
                await self._wait_for_next_batch()

    async def leave(self) -> None:
        """Tells the other replicas to forget our load, and sends what is left in the outbox."""
        with suppress(StoreDown):
            while self._bus.up:
                await self._send(leaving=True)
                if not self.outbox:
                    return

    async def _wait_for_store(self) -> None:
        while not self._bus.up:
            self.outbox.forget_idle_endpoints()  # Otherwise it would grow for as long as the outage lasts.
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT):
                    await self._bus.until_up()
        self._heartbeat_due_at = 0

    async def _wait_for_next_batch(self) -> None:
        await asyncio.sleep(min(_BATCH_DELAY + _BATCH_DELAY_PER_ROW * len(self._last_load), _MAX_BATCH_DELAY))
        is_prefilling = any(uncached_tokens for *_, uncached_tokens in self._last_load)
        timeout = _PREFILL_POLL_INTERVAL if is_prefilling else max(self._heartbeat_due_at - monotonic(), 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    async def _send(self, leaving: bool = False) -> None:
        now = monotonic()
        entries, prefix_events = self.outbox.take_batch()
        saves = self._persistence.save_commands(entries)
        messages = []
        if entries or prefix_events:
            messages.append((EVENTS, wire.write_events(entries, prefix_events, self._bus)))
        load = self.outbox.load(now)
        if load != self._last_load or now >= self._heartbeat_due_at or leaving:
            self._last_load = load
            self._heartbeat_due_at = now + _HEARTBEAT
            messages.append((LOAD, wire.write_load(load, self._bus.to_shared_time(now), leaving)))
        try:
            if messages:
                await self._bus.publish(*messages, after=saves)
        except (StoreDown, asyncio.CancelledError):
            # The commands may have run. An entry is safe to repeat, but a prompt would be counted twice.
            self.outbox.put_back(entries)
            raise
