"""Shares what routing depends on: sessions, prompts and load."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from llmproxy.cluster import wire
from llmproxy.cluster.members import Members
from llmproxy.cluster.outbox import Outbox
from llmproxy.cluster.peers import Peers
from llmproxy.cluster.session_archive import SessionArchive
from llmproxy.cluster.store import Store, StoreDown
from llmproxy.cluster.streams import Message, Reader, Stream
from llmproxy.fleet.pool import Pool
from llmproxy.sessions import Sessions
from llmproxy.tasks import Tasks
from llmproxy.waiting import move_on_after

EVENTS = Stream("events", kept_bytes=8 * 2**20, is_batched=True)
LOAD = Stream("load", is_batched=True, is_snapshot=True)

# Our load is sent at least this often, which makes up for a message that was lost.
_HEARTBEAT = 1.0
# This wait after each send lets changes gather. A message holds all of our load, so it grows with the fleet.
_BATCH_DELAY = 0.004
_BATCH_DELAY_PER_ROW = 50e-6
_MAX_BATCH_DELAY = 0.04
# No callback tells when a prefill ends, so the load is polled while one runs.
_PREFILL_POLL_INTERVAL = 0.01


class RoutingSync:
    """Applies the other replicas' changes, and sends ours: at once when idle, and in batches when busy."""

    def __init__(self, store: Store, members: Members, sessions: Sessions, archive: SessionArchive) -> None:
        self._store = store
        self._members = members
        self._sessions = sessions
        self._archive = archive
        self._peers = Peers()
        self._changed = asyncio.Event()
        # Whenever entries may have been lost, in either direction, the archive makes up for them.
        self.outbox = Outbox(on_change=self._changed.set, on_overflow=archive.reconcile)
        self._reader = Reader(store, (EVENTS, LOAD), self._receive, on_gap=archive.reconcile)
        self._last_load: list[wire.LoadRow] = []
        self._heartbeat_due_at = 0.0
        sessions.on_write = self.outbox.add
        members.on_leave.append(self._peers.forget_load)

    def configure(self, pools: Mapping[str, Pool]) -> None:
        for name, pool in pools.items():
            if self._peers.pools.get(name) is not pool:
                self._peers.watch(pool)
                self.outbox.watch(pool)
        self._peers.pools = pools

    def start(self, tasks: Tasks) -> None:
        tasks.keep_running(self._peers.follow_fleet_forever)
        tasks.keep_running(self._reader.read_forever)
        tasks.keep_running(self._send_forever)

    async def until_caught_up(self) -> None:
        await self._reader.caught_up.wait()

    async def leave(self) -> None:
        """Tells the other replicas to forget our load, and sends what is left in the outbox."""
        with suppress(StoreDown):
            while self._store.up:
                await self._send(leaving=True)
                if not self.outbox:
                    return

    def _receive(self, message: Message) -> None:
        if message.sender == self._store.replica_id:
            return
        if message.stream is LOAD:
            self._apply_load(message.sender, wire.read_load(message.data))
            return
        entries, prefix_events = wire.read_events(message.data, self._store)
        for entry in entries:
            self._sessions.merge(entry)
        for event in prefix_events:
            self._peers.apply_prefix_event(event)

    def _apply_load(self, sender: str, report: wire.Load) -> None:
        if report.leaving:
            self._members.said_goodbye(sender)
        self._members.heard_from(sender, self._store.to_local_time(report.at))
        if sender in self._members:
            self._peers.record_load(sender, report.load)

    async def _send_forever(self) -> None:
        while True:
            if not self._store.up:
                await self._wait_for_store()
            self._changed.clear()
            with suppress(StoreDown):
                await self._send()
            # A backlog is sent without delay. New changes wait for the next batch.
            has_backlog = len(self.outbox) > 0 and not self._changed.is_set()
            if not has_backlog:
                await self._wait_for_next_batch()

    async def _wait_for_store(self) -> None:
        while not self._store.up:
            self.outbox.forget_idle_endpoints()  # Otherwise it would grow for as long as the outage lasts.
            async with move_on_after(_HEARTBEAT):
                await self._store.until_up()
        self._heartbeat_due_at = 0

    async def _wait_for_next_batch(self) -> None:
        await asyncio.sleep(min(_BATCH_DELAY + _BATCH_DELAY_PER_ROW * len(self._last_load), _MAX_BATCH_DELAY))
        is_prefilling = any(uncached_tokens for *_, uncached_tokens in self._last_load)
        timeout = _PREFILL_POLL_INTERVAL if is_prefilling else max(self._heartbeat_due_at - monotonic(), 0)
        async with move_on_after(timeout):
            await self._changed.wait()

    async def _send(self, leaving: bool = False) -> None:
        store = self._store
        now = monotonic()
        entries, prefix_events = self.outbox.take_batch()
        commands = self._archive.save_commands(entries)
        if entries or prefix_events:
            commands += EVENTS.append_commands(store, wire.write_events(entries, prefix_events, store))
        load = self.outbox.load(now)
        if load != self._last_load or now >= self._heartbeat_due_at or leaving:
            self._last_load = load
            self._heartbeat_due_at = now + _HEARTBEAT
            commands += LOAD.append_commands(store, wire.write_load(load, store.to_shared_time(now), leaving))
        try:
            if commands:
                await store.run(*commands)
        except (StoreDown, asyncio.CancelledError):
            # The commands may have run. An entry is safe to repeat, but a prompt would be counted twice.
            self.outbox.put_back(entries)
            raise
