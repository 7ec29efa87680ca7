"""Keeps in the database which endpoint holds each stored response, and for which key."""

import asyncio
import sqlite3
import time
from collections import deque

from llmproxy.sessions import Entry, Sessions
from llmproxy.storage import StorageError
from llmproxy.storage.database import Database

_MAX_UNSAVED = 100_000
_PAGE = 1000


class SavedOwners:
    """A log of the owners, which is read at the start and whenever another process has added to it."""

    def __init__(self, database: Database, sessions: Sessions) -> None:
        self._database = database
        self._sessions = sessions
        self._unsaved: deque[Entry] = deque(maxlen=_MAX_UNSAVED)
        self._last_known = 0  # We have every row up to this id.
        sessions.on_owner = self._unsaved.append

    async def save(self) -> None:
        # Those that come meanwhile wait for the next round, or a busy gateway's would never end.
        for _ in range(0, len(self._unsaved), _PAGE):
            await self._save_page()

    async def load(self) -> None:
        select = f"SELECT * FROM owners WHERE id > ? ORDER BY id LIMIT {_PAGE}"
        while rows := await self._database.read(
            lambda db: db.execute(select, (self._last_known,)).fetchall()
        ):
            now = time.monotonic()
            offset = time.time() - now
            for _, key, value, written in rows:
                self._sessions.merge(Entry("response", key, value, min(written - offset, now)))
            self._last_known = rows[-1][0]

    async def _save_page(self) -> None:
        entries = [self._unsaved.popleft() for _ in range(min(len(self._unsaved), _PAGE))]
        offset = time.time() - time.monotonic()
        rows = [(entry.key, entry.value, entry.written + offset) for entry in entries]
        kept = self._sessions.maps["response"]

        def append(db: sqlite3.Connection) -> int:
            db.executemany("INSERT INTO owners VALUES (NULL, ?, ?, ?)", rows)
            [last] = db.execute("SELECT last_insert_rowid()").fetchone()
            db.execute("DELETE FROM owners WHERE id <= ?", (last - kept.capacity,))
            return int(last)

        try:
            last = await self._database.write(append)
        except (StorageError, asyncio.CancelledError):
            self._unsaved.extendleft(reversed(entries))
            raise
        if last - len(rows) == self._last_known:
            self._last_known = last


def delete_old_owners(db: sqlite3.Connection, ttl: float) -> None:
    """The rows are in order of age, so the search ends at the first that is young."""
    db.execute(
        "DELETE FROM owners WHERE id < "
        "coalesce((SELECT id FROM owners WHERE written > ? ORDER BY id LIMIT 1), 1 << 62)",
        (time.time() - ttl,),
    )
