"""Keeps in the database what each key owes to its budgets."""

import asyncio
import sqlite3
import time

from llmproxy.storage import StorageError
from llmproxy.storage.database import Database
from llmproxy.tenants.limits import Limits

_KEPT_FOR = 7 * 86400
_Row = tuple[str, str, float, int, float]  # The name, the budget, what is owed, the limit, and when.


class SavedBudgets:
    """Of what is owed here and what was saved, the larger counts, so it is safe to take on twice."""

    def __init__(self, database: Database, limits: Limits) -> None:
        self._database = database
        self._limits = limits
        self._unsaved = limits.charged = set()
        # It outlives a tenant, so that a name whose key is revoked and made again keeps its debt.
        self._debts: dict[tuple[str, str], _Row] = {}

    async def save(self) -> None:
        names = set(self._unsaved)
        self._unsaved.clear()
        rows: list[_Row] = []
        for name in names & self._limits.tenants.keys():
            tenant = self._limits.tenants[name]
            tenant.refill(time.monotonic())
            rows += [
                (name, budget, each.owed, each.limit, time.time()) for budget, each in tenant.buckets.items()
            ]
        if not rows:
            return
        self._debts |= {row[:2]: row for row in rows}
        try:
            await self._database.write(
                lambda db: db.executemany("REPLACE INTO budgets VALUES (?, ?, ?, ?, ?)", rows).close()
            )
        except (StorageError, asyncio.CancelledError):
            self._unsaved |= names
            raise

    async def load(self) -> None:
        rows = await self._database.read(lambda db: db.execute("SELECT * FROM budgets").fetchall())
        self._debts = {row[:2]: row for row in rows}
        self.apply()

    def apply(self) -> None:
        """Call it when the keys have changed, since a key that is new here may have spent before."""
        oldest = time.time() - _KEPT_FOR
        self._debts = {pair: row for pair, row in self._debts.items() if row[-1] >= oldest}
        for name, budget, owed, limit, saved_at in self._debts.values():
            if (tenant := self._limits.tenants.get(name)) and (bucket := tenant.buckets.get(budget)):
                bucket.refill(time.monotonic())
                refilled = max(time.time() - saved_at, 0.0) * limit / bucket.budget.period
                bucket.catch_up(owed - refilled, limit, 0.0)


def delete_old_budgets(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM budgets WHERE saved < ?", (time.time() - _KEPT_FOR,))
