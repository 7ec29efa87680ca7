"""Keeps the ledger in the database. Each run writes only its own totals, so a write is safe to repeat."""

import asyncio
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress

import orjson

from llmproxy.cluster.store import Store, StoreDown
from llmproxy.cluster.usage_archive import adopt_usage
from llmproxy.storage import StorageError
from llmproxy.storage.database import Database
from llmproxy.tenants.ledger import COLUMNS, RESOLUTIONS, Ledger, Period, Rows, add_row

_HAND_OVER_INTERVAL = 5.0
_ROWS_HANDED_OVER_AT_ONCE = 256
_RESOLUTION_OF = {resolution.length: resolution for resolution in RESOLUTIONS}
_SUMS = f"""
    SELECT usage.key, model, {", ".join(f"sum({column})" for column in COLUMNS)}
    FROM json_each(?) AS period CROSS JOIN usage
    WHERE (length, start) = (json_extract(period.value, '$[0]'), json_extract(period.value, '$[1]'))
        AND run != ?
    GROUP BY usage.key, model
"""


class SavedUsage:
    """The usage of every run on this folder. Without a store, it is the accounts' archive."""

    is_store = False

    def __init__(self, database: Database, ledger: Ledger, run: str) -> None:
        self._database = database
        self._ledger = ledger
        self._run = run
        self._unsaved = ledger.track_changes()

    async def save(self) -> None:
        self._ledger.post(time.time())
        for period in list(self._unsaved):
            await self._save_period(period)

    async def add_others(self, periods: Sequence[Period], totals: Rows) -> bool:
        wanted = orjson.dumps([(period.resolution.length, period.start) for period in periods]).decode()
        try:
            rows = await self._database.read(lambda db: db.execute(_SUMS, (wanted, self._run)).fetchall())
        except StorageError:
            return False
        for key, model, *counts in rows:
            add_row(totals, (key, model), counts)
        return True

    async def hand_over_forever(self, store: Store) -> None:
        """Moves the usage of other runs to the store, which may have been down when they ended."""
        while True:
            await store.until_up()
            with suppress(StoreDown, StorageError):
                while await self._hand_over_some(store):
                    pass
            await asyncio.sleep(_HAND_OVER_INTERVAL)

    async def _save_period(self, period: Period) -> None:
        pairs = self._unsaved.pop(period, set())
        start = (self._run, period.resolution.length, period.start)
        rows = [(*start, *pair, *self._ledger.periods[period][pair]) for pair in pairs]
        insert = f"REPLACE INTO usage VALUES (?, ?, ?, ?, ?{', ?' * len(COLUMNS)})"
        try:
            await self._database.write(lambda db: db.executemany(insert, rows).close())
        except (StorageError, asyncio.CancelledError):
            if period in self._ledger.periods:
                self._unsaved.setdefault(period, set()).update(pairs)
            raise

    async def _hand_over_some(self, store: Store) -> bool:
        select = f"SELECT * FROM usage WHERE run < ?1 OR run > ?1 LIMIT {_ROWS_HANDED_OVER_AT_ONCE}"
        rows = await self._database.read(lambda db: db.execute(select, (self._run,)).fetchall())
        if not rows:
            return False
        await adopt_usage(
            store,
            [
                (run, Period(_RESOLUTION_OF[length], start), (key, model), counts)
                for run, length, start, key, model, *counts in rows
            ],
        )
        # A row that a living process has raised meanwhile stays.
        delete = "DELETE FROM usage WHERE (run, length, start, key, model, requests) = (?, ?, ?, ?, ?, ?)"
        await self._database.write(lambda db: db.executemany(delete, [row[:6] for row in rows]).close())
        return len(rows) == _ROWS_HANDED_OVER_AT_ONCE


def delete_old_usage(db: sqlite3.Connection) -> None:
    oldest = [(resolution.length, resolution.oldest_start(time.time())) for resolution in RESOLUTIONS]
    db.executemany("DELETE FROM usage WHERE length = ? AND start < ?", oldest)
