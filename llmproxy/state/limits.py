"""Carries the reports on keys' limits between workers and replicas, and keeps what is owed in the store.

Claims are settled by the order of the reports, so all must take them from one bus. That is the store's while
it is up. Workers send a copy on their own bus, which counts only for one that has lost the store.
"""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Annotated

import orjson
from pydantic import BaseModel, Field

from llmproxy.state.bus import Bus, Message, Subscription
from llmproxy.state.local_bus import LocalBus
from llmproxy.state.store import Command, StoreDown
from llmproxy.state.store_bus import StoreBus
from llmproxy.state.topics import LIMITS, WORKERS_LIMITS
from llmproxy.tasks import Tasks
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.report import BudgetRows, Report

_SAVED_TTL = 7 * 86400
_HEARTBEAT = 1.0
_CHECK_INTERVAL = 0.25
# This wait after each report to the store lets changes gather. Requests wait for reports, so it is short.
_BATCH_DELAY = 0.001


class _Saved(BaseModel):
    at: Annotated[int, Field(ge=0, lt=2**62)]
    budgets: BudgetRows


class LimitsBus:
    """It leaves the buses alone while no key has a limit."""

    def __init__(
        self, local: LocalBus | None, remote: StoreBus | None, limits: Limits, timeout: float
    ) -> None:
        self.timeout = timeout
        self.unreadable = 0  # reports and saved values that were ignored
        self._local = local
        self._remote = remote
        self._limits = limits
        self._tasks = Tasks()
        self._subscription: Subscription | None = None  # to the store
        self._joined = asyncio.Event()  # We have read from the store what is owed.
        self._join_due = asyncio.Event()
        self._heartbeat_due_at = 0.0
        self._names: set[str] = set()
        if remote:
            remote.store.on_data_loss.append(self._rejoin)
            remote.store.on_reconnect.append(lambda _: self._rejoin())
        limits.bus = self

    @property
    def up(self) -> bool:
        return self._local is not None or self._is_on_store

    @property
    def _is_on_store(self) -> bool:
        return self._remote is not None and self._remote.up and self._joined.is_set()

    def expect_report(self) -> None:
        if self._local:
            self._local.hurry()

    def configure(self) -> None:
        """A key that is new here may have spent some of its budget elsewhere, or before a restart."""
        names = set(self._limits.tenants)
        if not names <= self._names:
            self._rejoin()
            self._report_all_soon()
        self._names = names

    async def start(self) -> None:
        if self._local:
            await self._local.follow([WORKERS_LIMITS], partial(self._receive, self._local)).caught_up.wait()
        if self._remote:
            self._tasks.keep_running(partial(self._join_forever, self._remote))
        self._tasks.keep_running(self._publish_forever)
        self._tasks.keep_running(self._tick_forever)

    async def until_joined(self) -> None:
        if self._names:
            await self._joined.wait()

    async def close(self) -> None:
        await self._tasks.close()
        if self.up:
            await self._publish(leaving=True)

    def _rejoin(self) -> None:
        self._joined.clear()
        self._join_due.set()

    def _report_all_soon(self) -> None:
        self._heartbeat_due_at = 0.0
        self._limits.has_news.set()

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            self._limits.expire_peers()
            if monotonic() + _CHECK_INTERVAL > self._heartbeat_due_at:
                self._report_all_soon()

    async def _publish_forever(self) -> None:
        while True:
            await self._limits.has_news.wait()
            if self.up:
                await self._publish()
                if self._is_on_store:
                    await asyncio.sleep(_BATCH_DELAY)
            else:
                self._limits.has_news.clear()  # The charges stay, and joining sets it again.

    async def _publish(self, leaving: bool = False) -> None:
        now = monotonic()
        whole = leaving or now >= self._heartbeat_due_at
        if whole:
            self._heartbeat_due_at = now + _HEARTBEAT
        report = self._limits.take_report(0, whole=whole, leaving=leaving)
        if not self._names:
            return
        # Until we have read what is owed, a report to the store would overwrite it with less.
        remote = self._remote if self._is_on_store else None
        if self._local:
            await self._local.publish((WORKERS_LIMITS, _pack(report, self._local, now, is_copy=bool(remote))))
        if remote:
            with suppress(StoreDown):
                message = (LIMITS, _pack(report, remote, now, is_copy=False))
                await remote.publish(message, after=_save_commands(remote, report, now))

    async def _join_forever(self, remote: StoreBus) -> None:
        while True:
            await self._join_due.wait()
            await remote.until_up()
            self._join_due.clear()
            try:
                await self._join(remote)
            except StoreDown:
                self._join_due.set()

    async def _join(self, remote: StoreBus) -> None:
        """The hash is read first, so that it holds no charge that a report after the history repeats."""
        if self._subscription:
            self._subscription.cancel()
            self._subscription = None
        name = remote.store.key("budgets")
        [saved] = await remote.store.run(("HGETALL", name))
        self._limits.forget_refilled_charges()
        stale = self._apply_saved(remote, saved)
        self._subscription = remote.follow([LIMITS], partial(self._receive, remote))
        await self._subscription.caught_up.wait()
        if not self._join_due.is_set():
            self._joined.set()
            self._report_all_soon()
        if stale:
            await remote.store.run(("HDEL", name, *stale))

    def _apply_saved(self, remote: StoreBus, saved: dict[bytes, bytes]) -> list[bytes]:
        """Gives the names that no replica has saved for a long time."""
        stale = []
        for name, value in saved.items():
            try:
                entry = _Saved.model_validate_json(value)
            except ValueError:
                self.unreadable += 1
                continue
            saved_at = remote.to_local_time(entry.at)
            if saved_at < monotonic() - _SAVED_TTL:
                stale.append(name)
            elif tenant := self._limits.tenants.get(name.decode(errors="replace")):
                self._limits.apply_budgets(tenant, entry.budgets, saved_at, is_history=True)
        return stale

    def _receive(self, bus: Bus, message: Message) -> None:
        if self._join_due.is_set() and not bus.is_local:
            return  # The charges of an outage come with what is owed, when we have joined again.
        try:
            report = Report.model_validate_json(message.data)
        except ValueError:
            self.unreadable += 1
            return
        if report.is_copy and self._is_on_store:
            return
        if message.sender == bus.member:
            self._limits.own_report_came_back(report.number)
        else:
            sent_at = bus.to_local_time(report.at)
            self._limits.apply_report(message.sender, report, sent_at, is_history=message.is_history)


def withdraw_holdings(bus: LocalBus, worker: str) -> None:
    """Gives back what a dead worker's requests held."""
    report = Report(v=1, at=0, number=0, whole=True, leaving=True, keys={})
    bus.send(WORKERS_LIMITS, _pack(report, bus, monotonic(), is_copy=False), sender=worker)


def _pack(report: Report, bus: Bus, now: float, is_copy: bool) -> bytes:
    fields = {**vars(report), "at": bus.to_shared_time(now), "is_copy": True}
    if not is_copy:
        del fields["is_copy"]
    return orjson.dumps(fields, default=tuple)


def _save_commands(bus: StoreBus, report: Report, now: float) -> list[Command]:
    saved: list[str | bytes] = []
    for name, (_, budgets) in report.keys.items():
        if budgets and (report.whole or any(charged for *_, charged in budgets.values())):
            saved += (name, orjson.dumps({"at": bus.to_shared_time(now), "budgets": budgets}))
    name = bus.store.key("budgets")
    return [("HSET", name, *saved), ("EXPIRE", name, _SAVED_TTL)] if saved else []
