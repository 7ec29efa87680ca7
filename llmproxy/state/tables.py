"""Small maps that every member of a group has a copy of, such as the endpoints that an operator has drained.

A change is told to the others and saved in the store. Of two changes to one key the later wins, so copies can
be merged in any order. A removal is remembered for a while, or an older copy would bring the key back.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import Field, TypeAdapter

from llmproxy.state.bus import replica_of
from llmproxy.state.group import Group
from llmproxy.state.store import Command, Store, StoreDown
from llmproxy.state.timeslice import TimeSlice
from llmproxy.tasks import Tasks

MAX_KEYS = 10_000
_REMOVAL_KEPT_FOR = 3600
_COPY_TIMEOUT = 2.0
_COPY_RETRY_DELAY = 0.1
_PAGE_BYTES = 256 * 1024
_SYNC_INTERVAL = 15.0
_SAVED_TTL = 7 * 86400


class TableFull(Exception):
    """The table has MAX_KEYS keys."""


class _Row(NamedTuple):
    table: str
    key: str
    at: Annotated[int, Field(ge=0, lt=2**62)]  # in microseconds of Unix time
    value: Any  # None stands for a removal.

    @property
    def field(self) -> bytes:
        return orjson.dumps((self.table, self.key))

    def is_later_than(self, other: "_Row") -> bool:
        """Equal times are settled by the values, so that all members settle them alike."""
        if self.at == other.at:
            return orjson.dumps(self.value) > orjson.dumps(other.value)
        return self.at > other.at


_ROW = TypeAdapter(_Row)
_ROWS = TypeAdapter(list[_Row])
_CURSOR = TypeAdapter[tuple[str, str] | None](tuple[str, str] | None)


class Table:
    """Its values are what JSON can hold, except None. Any process may have written them, so check them."""

    def __init__(self, name: str, tables: "Tables") -> None:
        self._name = name
        self._tables = tables
        self._values: dict[str, Any] = {}
        # Each is called with a key that was set or removed, here or elsewhere.
        self.on_change: list[Callable[[str], None]] = []

    @property
    def values(self) -> Mapping[str, Any]:
        return self._values

    async def set(self, key: str, value: Any) -> bool:
        """Takes effect here at once, and returns when the others have it.

        Gives False if some could not be reached. They get it when they can. Raises TableFull.
        """
        if key not in self._values and len(self._values) >= MAX_KEYS:
            raise TableFull
        return await self._tables.write(self._name, key, value)

    def set_nowait(self, key: str, value: Any) -> None:
        """As `set`, but the others are told in the background."""
        self._tables.write_nowait(self._name, key, value)

    async def until(self, condition: Callable[[Mapping[str, Any]], bool]) -> None:
        changed = asyncio.Event()

        def note_change(_: str) -> None:
            changed.set()

        self.on_change.append(note_change)
        try:
            while not condition(self._values):
                changed.clear()
                await changed.wait()
        finally:
            self.on_change.remove(note_change)

    async def remove(self, key: str) -> bool:
        """Returns as `set` does."""
        return await self._tables.write(self._name, key, None)

    def apply(self, key: str, value: Any) -> None:
        """Only `Tables` calls this."""
        if value == self._values.get(key):
            return
        if value is None:
            del self._values[key]
        else:
            self._values[key] = value
        for callback in list(self.on_change):
            callback(key)


class Tables:
    def __init__(self, group: Group, store: Store | None = None, keeper: str | None = None) -> None:
        """`keeper` is a worker's supervisor, whose copy outlives all workers."""
        self.unreadable = 0  # saved rows that were ignored
        self._group = group
        self._store = store
        self._keeper = keeper
        self._tables: dict[str, Table] = {}
        self._rows: dict[tuple[str, str], _Row] = {}
        self._removals: dict[tuple[str, str], None] = {}  # The oldest comes first.
        self._sync_due = asyncio.Event()
        self._tasks = Tasks()
        group.listen("tables.write", self._receive_rows)
        group.answer("tables.confirm", _confirm)
        group.answer("tables.read", self._give_rows)
        group.on_gap.append(self._recover_from_gap)
        if store:
            store.on_data_loss.append(self._sync_due.set)
            store.on_reconnect.append(lambda _: self._sync_due.set())

    def __getitem__(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(name, self)
        return self._tables[name]

    async def start(self) -> None:
        """Call it after the group's start."""
        if self._store:
            self._tasks.keep_running(self._sync_forever)
        await self._copy_from_keeper()
        await self._sync()

    async def close(self) -> None:
        await self._tasks.close()

    def _recover_from_gap(self) -> None:
        self._sync_due.set()
        self._tasks.start(self._copy_from_keeper())

    async def _copy_from_keeper(self) -> None:
        """Asks until it has all rows. A worker without them would lack endpoints and drains for good."""
        after: tuple[str, str] | None = None
        while self._keeper:
            question = orjson.dumps(after)
            answers = await self._group.ask(
                "tables.read", question, members=[self._keeper], timeout=_COPY_TIMEOUT
            )
            if self._keeper not in answers.by_member:
                await asyncio.sleep(_COPY_RETRY_DELAY)
                continue
            rows = _ROWS.validate_json(answers.by_member[self._keeper])
            if not rows:
                return
            for row in rows:
                self._merge(row)
            after = (rows[-1].table, rows[-1].key)

    async def write(self, table: str, key: str, value: Any) -> bool:
        return await self._spread([self._change(table, key, value)])

    def write_nowait(self, table: str, key: str, value: Any) -> None:
        row = self._change(table, key, value)

        async def spread() -> None:
            await self._spread([row])

        self._tasks.start(spread())

    def _change(self, table: str, key: str, value: Any) -> _Row:
        earlier = self._rows.get((table, key))
        # A change wins over the one that it replaces, even if this machine's clock is behind.
        row = _Row(table, key, max(time.time_ns() // 1000, earlier.at + 1 if earlier else 0), value)
        self._merge(row)
        return row

    async def _spread(self, rows: list[_Row]) -> bool:
        """The rows go in a note, which also reaches members that are late or that we do not know yet."""
        for page in _pages(rows):
            await self._group.tell("tables.write", page)
        answers, is_saved = await asyncio.gather(self._group.ask("tables.confirm"), self._save(rows))
        return is_saved and not answers.silent

    def _receive_rows(self, sender: str, data: bytes) -> None:
        news = [row for row in _ROWS.validate_json(data) if self._merge(row)]
        if replica_of(sender) != replica_of(self._group.member):
            self._tell_keeper(news)

    def _tell_keeper(self, rows: list[_Row]) -> None:
        """It does not follow the store, and would give a new worker what other replicas have removed."""
        for page in _pages(rows) if self._keeper else ():
            self._tasks.start(self._group.tell_own_machine("tables.write", page))

    async def _give_rows(self, question: bytes) -> bytes:
        """Gives a page of the rows that come after the one named, in the order of their names."""
        after = _CURSOR.validate_json(question)
        names = sorted(name for name in self._rows if after is None or name > after)
        return next(_pages(self._rows[name] for name in names), b"[]")

    def _merge(self, row: _Row) -> bool:
        """Gives True if the row was news."""
        name = (row.table, row.key)
        if (earlier := self._rows.get(name)) and not row.is_later_than(earlier):
            return False
        self._rows[name] = row
        self._removals.pop(name, None)
        if row.value is None:
            self._removals[name] = None
            if len(self._removals) > MAX_KEYS:
                self._forget_removal(next(iter(self._removals)))
        self[row.table].apply(row.key, row.value)
        return True

    def _forget_removal(self, name: tuple[str, str]) -> None:
        del self._removals[name]
        del self._rows[name]

    async def _save(self, rows: list[_Row]) -> bool:
        """A save may overwrite a later row. Whoever has that row puts it back at its next sync."""
        if not self._store:
            return True
        name = self._store.key("tables")
        fields = [part for row in rows for part in (row.field, orjson.dumps(tuple(row)))]
        try:
            await self._store.run(("HSET", name, *fields), ("EXPIRE", name, _SAVED_TTL))
        except StoreDown:
            return False
        return True

    async def _sync_forever(self) -> None:
        assert self._store
        while True:
            # A store that was down at the start has no reconnect to report, so its first success is awaited.
            if self._store.up:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SYNC_INTERVAL):
                        await self._sync_due.wait()
            await self._store.until_up()
            self._sync_due.clear()
            await self._sync()

    async def _sync(self) -> None:
        """Leaves both us and the store with the later row of each key."""
        if not self._store:
            return
        name = self._store.key("tables")
        with suppress(StoreDown):
            saved, _ = await self._store.run(("HGETALL", name), ("EXPIRE", name, _SAVED_TTL))
            stored = await self._merge_saved(saved.values())
            cutoff = (time.time() - _REMOVAL_KEPT_FOR) * 1e6
            for old in [each for each in self._removals if self._rows[each].at < cutoff]:
                self._forget_removal(old)
            if forgotten := [row.field for each, row in stored.items() if each not in self._rows]:
                command: Command = ("HDEL", name, *forgotten)
                await self._store.run(command)
            if unsaved := [row for each, row in self._rows.items() if stored.get(each) != row]:
                await self._spread(unsaved)

    async def _merge_saved(self, saved: Iterable[bytes]) -> dict[tuple[str, str], _Row]:
        stored = {}
        news = []
        time_slice = TimeSlice()
        for data in saved:
            try:
                row = _ROW.validate_json(data)
            except ValueError:
                self.unreadable += 1
                continue
            stored[row.table, row.key] = row
            if self._merge(row):
                news.append(row)
            await time_slice.yield_if_used_up()
        self._tell_keeper(news)
        return stored


async def _confirm(_: bytes) -> bytes:
    """Messages arrive in order, so whoever answers has had the note before the question."""
    return b""


def _pages(rows: Iterable[_Row]) -> Iterator[bytes]:
    """Yields JSON lists of the rows. A row that is larger than a page has one to itself."""
    page: list[bytes] = []
    size = 0
    for row in rows:
        data = orjson.dumps(tuple(row))
        if page and size + len(data) > _PAGE_BYTES:
            yield b"[%b]" % b",".join(page)
            page = []
            size = 0
        page.append(data)
        size += len(data)
    if page:
        yield b"[%b]" % b",".join(page)
