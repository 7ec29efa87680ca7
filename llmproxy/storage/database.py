"""The data folder's SQLite database, which is used from a thread of its own."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TypeVar

from llmproxy.storage import files
from llmproxy.storage.contract import StorageError
from llmproxy.storage.schema import MIGRATIONS, migrate, version_of

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_LOCK_TIMEOUT = 5.0  # for another process that is writing
_MAX_IDLE_LOG = 16 * 2**20
# A full disk takes some writes and refuses others, so one success does not end a problem.
_CALM_AFTER = 5.0


class Database:
    """Runs transactions one at a time, and raises StorageError for those that fail.

    It opens at the first, and tries again at each while it cannot. Once it has met damage it runs no more.
    """

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, it is in memory."""
        self.folder = folder
        self.problem = ""  # It has the cause and the cure, for the operator.
        self._failed_at = 0.0
        self._is_closed = False
        self._thread = ThreadPoolExecutor(1, "storage")
        # Only that thread uses these three.
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._damage = ""

    async def read(self, work: Work[T]) -> T:
        """It also works in a folder that cannot be written, so that keys work after a restart there."""
        return await self._run(partial(self._read, work))

    async def write(self, work: Work[T], *, flush: bool = False) -> T:
        """The change survives this process. With `flush`, it survives a power cut too."""
        synchronous = f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}"
        return await self._run(partial(self._transact, work, synchronous, "BEGIN IMMEDIATE"))

    async def empty_log(self) -> None:
        """SQLite's log holds copies of deleted records until they happen to be overwritten."""

        def empty(db: sqlite3.Connection) -> None:
            db.execute("PRAGMA busy_timeout = 0")  # A backup that is running must not hold up our thread.
            try:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").close()
            finally:
                db.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT * 1000:.0f}")

        await self._run(partial(self._transact, empty))

    async def probe(self) -> None:
        """Makes a write that changes nothing. This is how a problem is found to be over."""
        await self.write(lambda db: db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}").close())
        if self.problem and monotonic() - self._failed_at >= _CALM_AFTER:
            self.problem = ""
            log.info("The data folder %s can be written again", self.folder)

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await asyncio.wrap_future(self._thread.submit(self._close))
            self._thread.shutdown(wait=False)

    async def _run(self, job: Callable[[], T]) -> T:
        if self._is_closed:
            raise StorageError("The gateway is stopping.")
        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        except files.FAULTS as error:
            problem = files.describe(self.folder, error)
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
            self._failed_at = monotonic()
            raise StorageError(problem) from None

    def _read(self, work: Work[T]) -> T:
        try:
            return self._transact(work, "BEGIN")
        except (OSError, sqlite3.OperationalError):
            if self.folder and not self._db:
                path = self.folder / files.FILE_NAME
                with suppress(*files.FAULTS), closing(files.open_read_only(path)) as db:
                    db.execute("BEGIN")
                    version_of(db)
                    return work(db)
            raise

    def _transact(self, work: Work[T], *preamble: str) -> T:
        if self._damage:
            raise files.Damaged(self._damage)
        try:
            db = self._db = self._db or self._open()
            # SQLite would go on writing to a file that nobody will find again.
            if self._find_inode() != self._inode:
                raise files.Damaged("it was removed or replaced while in use")
            with db:
                for statement in preamble:
                    db.execute(statement)
                version_of(db)  # A newer process on this folder may have migrated it.
                return work(db)
        except files.FAULTS as error:
            if files.is_damage(error):
                self._damage = str(error)
            raise

    def _open(self) -> sqlite3.Connection:
        if self.folder:
            files.create(self.folder)
            files.check(self.folder / files.FILE_NAME)
        path = self.folder / files.FILE_NAME if self.folder else ":memory:"
        db = sqlite3.connect(path, timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG}")
            db.execute("PRAGMA secure_delete = ON")  # A deleted prompt must not linger in a free page.
            migrate(db)
            self._inode = self._find_inode()
        except files.FAULTS:
            db.close()
            raise
        return db

    def _find_inode(self) -> int:
        try:
            return (self.folder / files.FILE_NAME).stat().st_ino if self.folder else 0
        except FileNotFoundError:
            return 0

    def _close(self) -> None:
        if self._db:
            self._db.close()
