"""Carries the replicas' reports on keys' limits through a stream, and keeps what is owed in a hash."""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Annotated

import orjson
from pydantic import BaseModel, Field

from llmproxy.state.store import Command, Store, StoreDown
from llmproxy.state.timeslice import TimeSlice
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.report import BudgetRows, Report

_MAX_REPORTS = 256
_STREAM_TTL = 60
_SAVED_TTL = 7 * 86400
_HEARTBEAT = 1.0
_BLOCK_FOR = 0.5
_CHECK_INTERVAL = 0.25
# This wait after each report lets changes gather. Requests wait for reports, so it is short.
_BATCH_DELAY = 0.001

_Message = tuple[bytes, dict[bytes, bytes]]  # its id in the stream, and its fields


class _Saved(BaseModel):
    at: Annotated[int, Field(ge=0, lt=2**62)]
    budgets: BudgetRows


class LimitsBus:
    """It leaves the store alone while no key has a limit."""

    def __init__(self, store: Store, limits: Limits, timeout: float) -> None:
        self.timeout = timeout
        self.unreadable = 0  # reports and saved values that were ignored
        self._store = store
        self._limits = limits
        self._own_id = store.replica_id.encode()
        self._stream = store.key("limits")
        self._saved = store.key("budgets")
        self._cursor = b"0-0"
        self._joined = asyncio.Event()
        self._heartbeat_due_at = 0.0
        self._names: set[str] = set()
        store.on_data_loss.append(self._joined.clear)
        store.on_reconnect.append(lambda _: self._joined.clear())
        limits.bus = self

    @property
    def up(self) -> bool:
        return self._store.up and self._joined.is_set()

    def configure(self) -> None:
        """A key that is new here may have spent some of its budget elsewhere, or before a restart."""
        names = set(self._limits.tenants)
        if not names <= self._names:
            self._joined.clear()
        self._names = names

    async def until_joined(self) -> None:
        if self._names:
            await self._joined.wait()

    async def follow_forever(self) -> None:
        while True:
            await self._store.until_up()
            with suppress(StoreDown):
                if not self._names:
                    await asyncio.sleep(_CHECK_INTERVAL)
                elif self._joined.is_set():
                    await self._read()
                else:
                    await self._join()

    async def publish_forever(self) -> None:
        while True:
            # Until we have read what is owed, a report would overwrite it with less.
            await self._store.until_up()
            await self._joined.wait()
            if self.up:
                with suppress(StoreDown):
                    await self._publish()
            await asyncio.sleep(_BATCH_DELAY)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(self._heartbeat_due_at - monotonic(), 0)):
                    await self._limits.has_news.wait()

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL)
            self._limits.expire_peers()

    async def leave(self) -> None:
        if self.up:
            with suppress(StoreDown):
                await self._publish(leaving=True)

    async def _publish(self, leaving: bool = False) -> None:
        now = monotonic()
        whole = leaving or now >= self._heartbeat_due_at
        if whole:
            self._heartbeat_due_at = now + _HEARTBEAT
        report = self._limits.take_report(self._store.to_shared_time(now), whole=whole, leaving=leaving)
        if not self._names:
            return
        data = orjson.dumps(vars(report), default=tuple)
        commands: list[Command] = [
            ("XADD", self._stream, "MAXLEN", "~", _MAX_REPORTS, "*", "from", self._own_id, "data", data)
        ]
        saved: list[str | bytes] = []
        for name, (_, budgets) in report.keys.items():
            if budgets and (whole or any(charged for *_, charged in budgets.values())):
                saved += (name, orjson.dumps({"at": report.at, "budgets": budgets}))
        if saved:
            commands += [("HSET", self._saved, *saved), ("EXPIRE", self._saved, _SAVED_TTL)]
        if whole:
            commands.append(("EXPIRE", self._stream, _STREAM_TTL))
        await self._store.run(*commands)

    async def _join(self) -> None:
        """The hash is read first, so that it holds no charge that a report after our cursor repeats."""
        saved, history = await self._store.run(
            ("HGETALL", self._saved), ("XREVRANGE", self._stream, "+", "-", "COUNT", _MAX_REPORTS)
        )
        self._limits.forget_refilled_charges()
        stale = self._apply_saved(saved)
        self._cursor = b"0-0"
        await self._apply(history[::-1], is_history=True)
        self._heartbeat_due_at = 0.0
        self._limits.has_news.set()
        self._joined.set()
        if stale:
            await self._store.run(("HDEL", self._saved, *stale))

    def _apply_saved(self, saved: dict[bytes, bytes]) -> list[bytes]:
        """Gives the names that no replica has saved for a long time."""
        stale = []
        for name, value in saved.items():
            try:
                entry = _Saved.model_validate_json(value)
            except ValueError:
                self.unreadable += 1
                continue
            saved_at = self._store.to_local_time(entry.at)
            if saved_at < monotonic() - _SAVED_TTL:
                stale.append(name)
            elif tenant := self._limits.tenants.get(name.decode(errors="replace")):
                self._limits.apply_budgets(tenant, entry.budgets, saved_at, is_history=True)
        return stale

    async def _read(self) -> None:
        block = int(_BLOCK_FOR * 1000)
        command = ("XREAD", "COUNT", _MAX_REPORTS, "BLOCK", block, "STREAMS", self._stream, self._cursor)
        [reply] = await self._store.run(command, blocks_for=_BLOCK_FOR)
        for _, messages in reply or ():
            await self._apply(messages, is_history=False)

    async def _apply(self, messages: list[_Message], is_history: bool) -> None:
        time_slice = TimeSlice()
        for self._cursor, fields in messages:
            sender = fields.get(b"from", b"")
            try:
                report = Report.model_validate_json(fields.get(b"data", b""))
            except ValueError:
                self.unreadable += 1
                continue
            if sender == self._own_id:
                self._limits.own_report_came_back(report.number)
            else:
                sent_at = self._store.to_local_time(report.at)
                self._limits.apply_report(sender, report, sent_at, is_history=is_history)
            await time_slice.yield_if_used_up()
