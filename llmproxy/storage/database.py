"""The data folder's SQLite database, which is used from a thread of its own."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from llmproxy.storage.contract import StorageError
from llmproxy.storage.schema import ForeignDatabase, migrate, version_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

FILE_NAME = "llmproxy.db"
_LOCK_TIMEOUT = 5.0  # for another process that is writing
_MAX_IDLE_WAL = 16 * 2**20


class Database:
    """Runs transactions one at a time. It opens at the first, and tries again at each while it cannot."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, it is in memory."""
        self.folder = folder
        self._thread = ThreadPoolExecutor(1, "storage")
        self._db: sqlite3.Connection | None = None

    async def read(self, work: Work[T]) -> T:
        return await self._run(work, "BEGIN")

    async def write(self, work: Work[T]) -> T:
        return await self._run(work, "BEGIN IMMEDIATE")

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._close))

    async def _run(self, work: Work[T], begin: str) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._transact, work, begin))
        except (OSError, sqlite3.Error, ForeignDatabase) as error:
            raise StorageError(f"The data folder {self.folder} cannot be used: {error}") from None

    def _transact(self, work: Work[T], begin: str) -> T:
        db = self._db = self._db or self._open()
        with db:
            db.execute(begin)
            return work(db)

    def _open(self) -> sqlite3.Connection:
        path = _private_file(self.folder) if self.folder else ":memory:"
        db = sqlite3.connect(path, timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
        try:
            version_of(db)
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_WAL}")
            migrate(db)
        except (sqlite3.Error, ForeignDatabase):
            db.close()
            raise
        return db

    def _close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


def _private_file(folder: Path) -> Path:
    """SQLite gives its other files the permissions of this one."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / FILE_NAME
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    return path
