"""Carries the reports on keys' limits between replicas, and keeps what is owed in the store."""

import asyncio
from contextlib import suppress
from time import monotonic

import orjson

from llmproxy.cluster.claims import Claims
from llmproxy.cluster.members import Members
from llmproxy.cluster.store import Command, Store, StoreDown
from llmproxy.cluster.streams import Message, Reader, Stream
from llmproxy.cluster.wire import LimitsReport, SavedBudgets
from llmproxy.tasks import Tasks
from llmproxy.tenants.limits import Limits
from llmproxy.waiting import move_on_after

_LIMITS = Stream("limits")
_SAVED_TTL = 7 * 86400
_HEARTBEAT = 1.0
# This wait after each report lets changes gather. Requests wait for reports, so it is short.
_BATCH_DELAY = 0.001


class LimitsSync:
    """Reads what is owed from the store, and then exchanges reports. It starts over after each outage."""

    def __init__(self, store: Store, members: Members, limits: Limits, timeout: float) -> None:
        self._store = store
        self._members = members
        self._limits = limits
        self._claims = limits.arbiter = Claims(limits, timeout, self._has_rivals)
        self._caught_up = asyncio.Event()
        self._restart_due = asyncio.Event()
        self._names: set[str] = set()
        members.on_leave.append(self._claims.release_all)
        store.on_data_loss.append(self._restart)
        store.on_reconnect.append(lambda _: self._restart())

    def configure(self) -> None:
        """A key that is new here may have spent some of its budget elsewhere, or before a restart."""
        names = set(self._limits.tenants)
        if not names <= self._names:
            self._restart()
        self._names = names

    def start(self, tasks: Tasks) -> None:
        tasks.keep_running(self._read_forever)
        tasks.keep_running(self._send_forever)

    async def until_caught_up(self) -> None:
        await self._caught_up.wait()

    async def leave(self) -> None:
        if self._is_in_sync():
            await self._send(whole=True, leaving=True)

    def _is_in_sync(self) -> bool:
        """Whether we know what is owed. Until then, a report of ours would overwrite that with less."""
        return self._store.up and self._caught_up.is_set()

    def _has_rivals(self) -> bool:
        return self._is_in_sync() and len(self._members) > 0

    def _restart(self) -> None:
        self._caught_up.clear()
        self._restart_due.set()

    async def _read_forever(self) -> None:
        while True:
            await self._store.until_up()
            self._restart_due.clear()
            with suppress(StoreDown):
                await self._read_until_restart()

    async def _read_until_restart(self) -> None:
        # The saved budgets come first, so that they hold no charge that a report after the history repeats.
        await self._load_saved()
        reader = Reader(self._store, [_LIMITS], self._receive)
        tasks = Tasks()
        try:
            tasks.keep_running(reader.read_forever)
            await reader.caught_up.wait()
            if not self._restart_due.is_set():
                self._caught_up.set()
                await self._restart_due.wait()
        finally:
            await tasks.close()

    async def _load_saved(self) -> None:
        """Also deletes the budgets that no replica has saved for a long time."""
        store = self._store
        [saved] = await store.run(("HGETALL", store.key("budgets")))
        self._claims.forget_refilled_charges()
        stale = []
        for name, value in saved.items():
            with store.ignoring_unreadable():
                entry = SavedBudgets.model_validate_json(value)
                saved_at = store.to_local_time(entry.at)
                if saved_at < monotonic() - _SAVED_TTL:
                    stale.append(name)
                else:
                    self._claims.apply_budgets(
                        name.decode(errors="replace"), entry.budgets, saved_at, is_history=True
                    )
        if stale:
            await store.run(("HDEL", store.key("budgets"), *stale))

    def _receive(self, message: Message) -> None:
        if self._restart_due.is_set():
            return  # The charges of an outage come with what is owed, when we have started over.
        report = LimitsReport.model_validate_json(message.data)
        sender = message.sender
        if sender == self._store.replica_id:
            self._claims.own_report_came_back(report.number)
            return
        sent_at = self._store.to_local_time(report.at)
        for name, (_, budgets) in report.keys.items():
            self._claims.apply_budgets(name, budgets, sent_at, is_history=message.is_history)
        if report.leaving:
            self._members.said_goodbye(sender)
        self._members.heard_from(sender, sent_at)
        if sender in self._members:
            self._claims.apply_holdings(sender, report)

    async def _send_forever(self) -> None:
        heartbeat_due_at = 0.0
        while True:
            while not self._is_in_sync():
                await self._store.until_up()
                await self._caught_up.wait()
                heartbeat_due_at = 0.0
            if whole := monotonic() >= heartbeat_due_at:
                heartbeat_due_at = monotonic() + _HEARTBEAT
            await self._send(whole=whole)
            await asyncio.sleep(_BATCH_DELAY)
            async with move_on_after(heartbeat_due_at - monotonic()):
                await self._claims.has_news.wait()

    async def _send(self, *, whole: bool, leaving: bool = False) -> None:
        store = self._store
        report = self._claims.take_report(store.to_shared_time(monotonic()), whole=whole, leaving=leaving)
        data = orjson.dumps(vars(report), default=tuple)
        with suppress(StoreDown):
            await store.run(*self._save_commands(report), *_LIMITS.append_commands(store, data))

    def _save_commands(self, report: LimitsReport) -> list[Command]:
        saved: list[str | bytes] = []
        for name, (_, budgets) in report.keys.items():
            if budgets and (report.whole or any(charged for *_, charged in budgets.values())):
                saved += (name, orjson.dumps({"at": report.at, "budgets": budgets}))
        key = self._store.key("budgets")
        return [("HSET", key, *saved), ("EXPIRE", key, _SAVED_TTL)] if saved else []
