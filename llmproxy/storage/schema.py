"""The tables of the database, and the steps by which an older database comes to have them."""

import sqlite3
from collections.abc import Sequence

_APPLICATION_ID = int.from_bytes(b"llmp")

# A database's version is the number of these steps that it has had. A released step is never changed.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        # A value is apart from its record, so that renewing or listing a record does not touch the value.
        """CREATE TABLE records (
            id INTEGER PRIMARY KEY, space TEXT, owner TEXT, name TEXT, size INTEGER, written REAL,
            expires REAL, UNIQUE (space, owner, name))""",
        "CREATE INDEX records_by_age ON records (space, owner, written, name)",
        "CREATE INDEX records_by_expiry ON records (expires)",
        "CREATE TABLE record_values (id INTEGER PRIMARY KEY, value BLOB)",
        "CREATE TABLE record_sizes (space TEXT, owner TEXT, size INTEGER, PRIMARY KEY (space, owner))",
        """CREATE TRIGGER record_added AFTER INSERT ON records BEGIN
            INSERT INTO record_sizes VALUES (new.space, new.owner, new.size)
                ON CONFLICT (space, owner) DO UPDATE SET size = size + new.size;
        END""",
        """CREATE TRIGGER record_deleted AFTER DELETE ON records BEGIN
            DELETE FROM record_values WHERE id = old.id;
            UPDATE record_sizes SET size = size - old.size WHERE space = old.space AND owner = old.owner;
            DELETE FROM record_sizes WHERE space = old.space AND owner = old.owner AND size = 0;
        END""",
    ),
    (
        """CREATE TABLE usage (
            run TEXT, length INTEGER, start INTEGER, key TEXT, model TEXT, requests INTEGER,
            prompt_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER, estimated_requests INTEGER,
            PRIMARY KEY (length, start, run, key, model)) WITHOUT ROWID""",
        "CREATE INDEX usage_by_run ON usage (run)",
        """CREATE TABLE budgets (
            key TEXT, budget TEXT, owed REAL, size INTEGER, saved REAL, PRIMARY KEY (key, budget))""",
        "CREATE TABLE owners (id INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB, value BLOB, written REAL)",
        "CREATE TABLE table_rows (name TEXT, key TEXT, value BLOB, PRIMARY KEY (name, key))",
    ),
)


class ForeignDatabase(Exception):
    """The database is not one that this release may write to."""


def version_of(db: sqlite3.Connection, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> int:
    """Raises ForeignDatabase. It only reads."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if version > len(migrations):
        raise ForeignDatabase(
            f"a newer llmproxy wrote it (schema version {version}, and this one knows {len(migrations)})"
        )
    if tables and application != _APPLICATION_ID:
        raise ForeignDatabase("it belongs to another program")
    return int(version)


def migrate(db: sqlite3.Connection, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> None:
    """Takes all the missing steps, or none. Another process may be trying the same."""
    if version_of(db, migrations) == len(migrations):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in migrations[version_of(db, migrations) :]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(migrations)}")
