"""The records' home in the database."""

import sqlite3
import time
from collections.abc import Mapping, Sequence

import orjson

from llmproxy.storage.contract import Listed
from llmproxy.storage.database import Database

_SWEEP_BATCH = 512
_NAMED = "space = ? AND owner = ? AND name IN (SELECT value FROM json_each(?))"


class DatabaseRecords:
    """A `Storage`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(
        self, space: str, owner: str, values: Mapping[str, bytes], keep: float, renew: Sequence[str] = ()
    ) -> None:
        def write(db: sqlite3.Connection) -> None:
            now = time.time()
            delete_expired(db)
            db.execute(f"DELETE FROM records WHERE {_NAMED}", (space, owner, _json(list(values))))
            db.execute(
                f"UPDATE records SET written = ?, expires = ? WHERE {_NAMED} AND expires > ?",
                (now, now + keep, space, owner, _json(renew), now),
            )
            for name, value in values.items():
                row = (space, owner, name, len(value), now, now + keep)
                added = db.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
                db.execute("INSERT INTO record_values VALUES (?, ?)", (added.lastrowid, value))

        await self._database.write(write)

    async def get(self, space: str, owner: str, names: Sequence[str]) -> list[bytes | None]:
        query = f"SELECT name, value FROM records NATURAL JOIN record_values WHERE {_NAMED} AND expires > ?"
        found = await self._database.read(
            lambda db: dict(db.execute(query, (space, owner, _json(names), time.time())))
        )
        return [found.get(name) for name in names]

    async def delete(self, space: str, owner: str, names: Sequence[str]) -> None:
        await self._database.write(
            lambda db: db.execute(f"DELETE FROM records WHERE {_NAMED}", (space, owner, _json(names))).close()
        )

    async def oldest(self, space: str, owner: str, limit: int, skip: int = 0) -> list[Listed]:
        def select(db: sqlite3.Connection) -> list[Listed]:
            delete_expired(db)
            rows = db.execute(
                "SELECT name, size, written FROM records WHERE space = ? AND owner = ? "
                "ORDER BY written, name LIMIT ? OFFSET ?",
                (space, owner, limit, skip),
            )
            return [Listed(*row) for row in rows]

        return await self._database.write(select)

    async def sizes(self, space: str) -> dict[str, int]:
        def select(db: sqlite3.Connection) -> dict[str, int]:
            delete_expired(db)
            return dict(db.execute("SELECT owner, size FROM record_sizes WHERE space = ? AND size", (space,)))

        return await self._database.write(select)


def delete_expired(db: sqlite3.Connection) -> bool:
    """Deletes a batch, and gives whether there may be more."""
    deleted = db.execute(
        "DELETE FROM records WHERE id IN (SELECT id FROM records WHERE expires <= ? LIMIT ?)",
        (time.time(), _SWEEP_BATCH),
    )
    return deleted.rowcount == _SWEEP_BATCH


def _json(names: Sequence[str]) -> str:
    return orjson.dumps(names).decode()
