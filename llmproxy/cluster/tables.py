"""Small maps that every replica has a copy of, such as the endpoints that an operator has drained.

A change is told to the others and saved in the store. Of two changes to one key the later wins, so copies can
be merged in any order. A removal is remembered for a while, or an older copy would bring the key back.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import Field, TypeAdapter

from llmproxy.cluster.group import Group
from llmproxy.cluster.store import Store, StoreDown
from llmproxy.waiting import TimeSlice, move_on_after

MAX_KEYS = 10_000
_REMOVAL_KEPT_FOR = 3600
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


class Table:
    """A map of strings to what JSON can hold, except None. Any replica may have written a value, so check it.

    `Tables` gives those that replicas share. One that is made without `write` is this gateway's alone.
    """

    def __init__(self, write: Callable[[str, Any], Awaitable[bool]] | None = None) -> None:
        self._write = write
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
        if value is not None and key not in self._values and len(self._values) >= MAX_KEYS:
            raise TableFull
        if self._write:
            return await self._write(key, value)
        self.apply(key, value)
        return True

    async def remove(self, key: str) -> bool:
        """Returns as `set` does."""
        return await self.set(key, None)

    def apply(self, key: str, value: Any) -> None:
        """Changes our copy only."""
        if value == self._values.get(key):
            return
        if value is None:
            del self._values[key]
        else:
            self._values[key] = value
        for callback in self.on_change:
            callback(key)


class Tables:
    """The shared tables by name, and the rows that keep all copies of them alike."""

    def __init__(self, store: Store, group: Group) -> None:
        self._store = store
        self._group = group
        self._key = store.key("tables")
        self._tables: dict[str, Table] = {}
        self._rows: dict[tuple[str, str], _Row] = {}
        self._removals: dict[tuple[str, str], None] = {}  # The oldest comes first.
        self._sync_due = asyncio.Event()
        group.listen("tables.write", self._receive_rows)
        group.answer("tables.confirm", _confirm)
        group.on_gap.append(self._sync_due.set)
        store.on_data_loss.append(self._sync_due.set)
        store.on_reconnect.append(lambda _: self._sync_due.set())

    def __getitem__(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(partial(self._write, name))
        return self._tables[name]

    async def sync_forever(self) -> None:
        while True:
            # A store that was down at the start has no reconnect to report, so its first success is awaited.
            if self._store.up:
                async with move_on_after(_SYNC_INTERVAL):
                    await self._sync_due.wait()
            await self._store.until_up()
            self._sync_due.clear()
            await self.sync()

    async def sync(self) -> None:
        """Leaves both us and the store with the later row of each key."""
        with suppress(StoreDown):
            saved, _ = await self._store.run(("HGETALL", self._key), ("EXPIRE", self._key, _SAVED_TTL))
            stored = await self._merge_saved(saved.values())
            cutoff = (time.time() - _REMOVAL_KEPT_FOR) * 1e6
            for old in [each for each in self._removals if self._rows[each].at < cutoff]:
                self._forget_removal(old)
            if forgotten := [row.field for each, row in stored.items() if each not in self._rows]:
                await self._store.run(("HDEL", self._key, *forgotten))
            if unsaved := [row for each, row in self._rows.items() if stored.get(each) != row]:
                await self._spread(unsaved)

    def restore(self, table: str, key: str, value: Any, *, is_final: bool) -> None:
        """Takes in a value that was kept elsewhere. Unless it is final, any other row of its key wins."""
        self._merge(self._latest_row(table, key, value) if is_final else _Row(table, key, 0, value))
        self._sync_due.set()

    async def _write(self, table: str, key: str, value: Any) -> bool:
        row = self._latest_row(table, key, value)
        self._merge(row)
        return await self._spread([row])

    def _latest_row(self, table: str, key: str, value: Any) -> _Row:
        """A change wins over the one that it replaces, even if this machine's clock is behind."""
        earlier = self._rows.get((table, key))
        return _Row(table, key, max(time.time_ns() // 1000, earlier.at + 1 if earlier else 0), value)

    async def _spread(self, rows: list[_Row]) -> bool:
        """The rows go in a note, which also reaches members that are late or that we do not know yet."""
        for page in _pages(rows):
            await self._group.tell("tables.write", page)
        answers, is_saved = await asyncio.gather(self._group.ask("tables.confirm"), self._save(rows))
        return is_saved and not answers.silent

    def _receive_rows(self, data: bytes) -> None:
        for row in _ROWS.validate_json(data):
            self._merge(row)

    def _merge(self, row: _Row) -> None:
        name = (row.table, row.key)
        if (earlier := self._rows.get(name)) and not row.is_later_than(earlier):
            return
        self._rows[name] = row
        self._removals.pop(name, None)
        if row.value is None:
            self._removals[name] = None
            if len(self._removals) > MAX_KEYS:
                self._forget_removal(next(iter(self._removals)))
        self[row.table].apply(row.key, row.value)

    def _forget_removal(self, name: tuple[str, str]) -> None:
        del self._removals[name]
        del self._rows[name]

    async def _save(self, rows: list[_Row]) -> bool:
        """A save may overwrite a later row. Whoever has that row puts it back at its next sync."""
        fields = [part for row in rows for part in (row.field, orjson.dumps(tuple(row)))]
        try:
            await self._store.run(("HSET", self._key, *fields), ("EXPIRE", self._key, _SAVED_TTL))
        except StoreDown:
            return False
        return True

    async def _merge_saved(self, saved: Iterable[bytes]) -> dict[tuple[str, str], _Row]:
        stored = {}
        time_slice = TimeSlice()
        for data in saved:
            with self._store.ignoring_unreadable():
                row = _ROW.validate_json(data)
                stored[row.table, row.key] = row
                self._merge(row)
            await time_slice.yield_if_used_up()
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
