"""Makes this gateway carry on where its last run stopped."""

import asyncio
import logging
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from prometheus_client import Metric

from llmproxy.cluster.store import Store
from llmproxy.folder.budgets import SavedBudgets, delete_old_budgets
from llmproxy.folder.owners import SavedOwners, delete_old_owners
from llmproxy.folder.tables import SavedTables
from llmproxy.folder.usage import SavedUsage, delete_old_usage
from llmproxy.sessions import Sessions
from llmproxy.storage import StorageError
from llmproxy.storage.database import Database
from llmproxy.storage.records import delete_expired
from llmproxy.tasks import Tasks
from llmproxy.telemetry.metrics import scalar
from llmproxy.tenants.accounts import Accounts

log = logging.getLogger(__name__)

_SYNC_INTERVAL = 0.4
_SWEEP_INTERVAL = 60.0


class _Copy(Protocol):
    """A part of the database that is also in memory. Both methods may raise StorageError."""

    async def save(self) -> None: ...

    async def load(self) -> None: ...


class DataFolder:
    """This gateway's use of its data folder, which other processes may be using too."""

    def __init__(
        self, database: Database, sessions: Sessions, accounts: Accounts, store: Store | None
    ) -> None:
        self.database = database
        self.tables = SavedTables(database)
        self.budgets = SavedBudgets(database, accounts.limits)
        self._sessions = sessions
        self._store = store
        self._tasks = Tasks()
        self._loaded_version: int | None = None
        # The store knows a run's usage by its replica's name.
        self._usage = SavedUsage(
            database, accounts.ledger, store.replica_id if store else secrets.token_hex(8)
        )
        self._copies: list[_Copy] = [self.tables, self.budgets]
        if not store:
            accounts.archive = self._usage
            self._copies.append(SavedOwners(database, sessions))

    @property
    def is_loaded(self) -> bool:
        return self._loaded_version is not None

    async def start(self) -> None:
        """Returns after the first attempt to load, whatever came of it."""
        with suppress(StorageError):
            await self._load()
            await self.database.probe()
            log.info("The data folder is %s", self.database.folder)
        self._tasks.keep_running(self._sync_forever)
        self._tasks.keep_running(self._sweep_forever)
        if self._store:
            self._tasks.start(self._usage.hand_over_forever(self._store))

    async def close(self) -> bool:
        """Gives whether all was saved."""
        await self._tasks.close()
        try:
            await self._save()
        except StorageError as error:
            log.error("The last changes could not be saved. %s", error)
            return False
        return True

    def metrics(self) -> Iterator[Metric]:
        is_up = int(not self.database.problem)
        yield scalar("gauge", "data_folder_up", "1 while the data folder takes what is written.", is_up)

    async def _sync_forever(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_INTERVAL)
            with suppress(StorageError):
                await self._load()
                await self._save()
                if self.database.problem:
                    await self.database.probe()

    async def _load(self) -> None:
        """SQLite changes this version when another process has written."""
        [version] = await self.database.read(lambda db: db.execute("PRAGMA data_version").fetchone())
        # Versions compare only within a connection, and a folder that cannot be written has no lasting one.
        if version != self._loaded_version or self.database.problem:
            for copy in self._copies:
                await copy.load()
            self._loaded_version = version

    async def _save(self) -> None:
        for copy in self._copies:
            await copy.save()
        await self._usage.save()

    async def _sweep_forever(self) -> None:
        def sweep(db: sqlite3.Connection) -> None:
            delete_old_usage(db)
            delete_old_budgets(db)
            delete_old_owners(db, self._sessions.maps["response"].ttl)

        while True:
            with suppress(StorageError):
                await self.database.write(sweep)
                while await self.database.write(delete_expired):
                    pass
                await self.database.empty_log()
            await asyncio.sleep(_SWEEP_INTERVAL)
