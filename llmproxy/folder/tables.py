"""Keeps small maps in the database, such as the endpoints that an operator has drained."""

import asyncio
import sqlite3
from functools import partial
from typing import Any

import orjson

from llmproxy.cluster.tables import Table
from llmproxy.storage import StorageError
from llmproxy.storage.database import Database


class SavedTables:
    """The tables by name. A change takes effect at once, and one that cannot be saved now is saved later."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tables: dict[str, Table] = {}
        self._unsaved: dict[tuple[str, str], Any] = {}  # by table and key
        self._loaded: dict[tuple[str, str], bytes] = {}
        self._lock = asyncio.Lock()  # What a load has read must not undo a change that was saved since.

    def __getitem__(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = Table(partial(self._write, name))
        return self._tables[name]

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def change(self, table: str, key: str, value: Any) -> None:
        """Does what `Table.set` does, but leaves the saving to the next `save`."""
        self._unsaved[table, key] = value
        self[table].apply(key, value)

    async def save(self) -> None:
        async with self._lock:
            if not (changes := dict(self._unsaved)):
                return
            rows = {name: orjson.dumps(value) for name, value in changes.items() if value is not None}

            def write(db: sqlite3.Connection) -> None:
                db.executemany("DELETE FROM table_rows WHERE name = ? AND key = ?", changes)
                db.executemany(
                    "INSERT INTO table_rows VALUES (?, ?, ?)", [(*name, rows[name]) for name in rows]
                )

            await self._database.write(write, flush=True)
            for name, value in changes.items():
                self._loaded.pop(name, None)
                if self._unsaved[name] is value:
                    del self._unsaved[name]
            self._loaded |= rows

    async def load(self) -> None:
        async with self._lock:
            rows = await self._database.read(lambda db: db.execute("SELECT * FROM table_rows").fetchall())
            earlier, self._loaded = self._loaded, {(table, key): value for table, key, value in rows}
            for name in (earlier.keys() | self._loaded.keys()) - self._unsaved.keys():
                if (value := self._loaded.get(name)) != earlier.get(name):
                    self[name[0]].apply(name[1], orjson.loads(value) if value else None)

    async def _write(self, table: str, key: str, value: Any) -> bool:
        self.change(table, key, value)
        try:
            await self.save()
        except StorageError:
            return False
        return True
