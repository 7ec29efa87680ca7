"""A data folder that cannot be used is a problem for the operator, and never for a request."""

import os
import resource
import signal
import sqlite3

import pytest

from llmproxy.storage import StorageError, database
from llmproxy.storage.database import Database
from llmproxy.storage.records import DatabaseRecords
from llmproxy.storage.schema import MIGRATIONS, migrate, version_of
from tests.storage.admin_calls import fleet_of, kill, make_key, problems_of, revoke, sql, status_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, metered


def overwrite(folder):
    (folder / "llmproxy.db").write_bytes(b"no database " * 1000)


def damage_a_page(folder):
    with (folder / "llmproxy.db").open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 4096)


def make_newer(folder):
    sql(folder, f"PRAGMA user_version = {len(MIGRATIONS) + 1}")


def make_foreign(folder):
    sql(folder, "PRAGMA application_id = 7")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (overwrite, "is damaged"),
        (damage_a_page, "is damaged"),
        (make_newer, "a newer llmproxy wrote it"),
        (make_foreign, "belongs to another program"),
    ],
)
async def test_a_database_that_cannot_be_used_is_left_alone(gateway, backend, folder, llmproxy, spoil, words):
    server = await backend()
    await (await gateway(server)).proxy.close()
    spoil(folder)
    before = (folder / "llmproxy.db").read_bytes()

    running = await gateway(server)
    assert await status_of(running) == 200
    assert (await metered(running))["requests"] == 1
    assert words in await problems_of(running)
    assert await eventually(lambda: running.log.count(words)) == 1
    assert await running.metric("llmproxy_data_folder_up") == 0
    assert (await running.admin.post("/api/keys", json={"name": "new"})).status == 503
    assert await status_of(running) == 200
    await running.proxy.close()
    code, report = await llmproxy("doctor", "--backend", server.url, "--data-dir", str(folder))
    assert code == 1 and words in report
    assert (folder / "llmproxy.db").read_bytes() == before


async def test_what_could_not_be_written_is_saved_once_it_can(gateway, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_CALM_AFTER", 0)
    (obstacle := tmp_path / "file").touch()
    running = await gateway(await backend("a"), await backend("b"), data_dir=obstacle / "data")
    assert await status_of(running) == 200
    assert (
        "cannot be written" in (await (await running.admin.post("/api/drain?endpoint=a")).json())["partial"]
    )

    obstacle.unlink()

    async def is_well():
        return not await problems_of(running)

    await eventually(is_well)
    assert sql(obstacle / "data", "SELECT count(*) FROM table_rows") == [(1,)]
    assert sql(obstacle / "data", "SELECT sum(requests) FROM usage WHERE length = 86400") == [(1,)]


async def test_a_full_disk_confirms_nothing(process, backend, folder):
    running = await process(await backend(), auth=auth())
    made = await make_key(running)
    # No file may grow beyond the size that SQLite's log has now, which leaves room for our own.
    room = (folder / "llmproxy.db-wal").stat().st_size
    resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

    assert await status_of(running, TEAM) == 200
    assert (await running.admin.post("/api/keys", json={"name": "other"})).status == 503
    assert await revoke(running) == 503
    assert await status_of(running, made) == 401
    assert "cannot be written" in await problems_of(running)
    assert (await fleet_of(running))["endpoints"][0]["state"] == "ready"

    resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert await revoke(running) == 200
    assert sql(folder, "SELECT count(*) FROM table_rows WHERE instr(value, 'revoked')") == [(1,)]


@pytest.mark.parametrize("is_killed", [False, True])
async def test_keys_hold_after_a_restart_on_a_full_disk(process, backend, is_killed):
    server = await backend()
    first = await process(server)
    kept, revoked = await make_key(first, "kept"), await make_key(first, "revoked")
    await revoke(first, "revoked")
    if is_killed:  # This leaves the keys in SQLite's log.
        await kill(first)
    else:
        first.process.send_signal(signal.SIGINT)
        await first.process.wait()

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, resource.RLIM_INFINITY))

    second = await process(server, spawn={"preexec_fn": fill_the_disk})
    assert [await status_of(second, each) for each in (kept, revoked, None)] == [200, 401, 401]
    assert "cannot be written" in await problems_of(second)


async def test_a_read_only_database_is_read_and_later_written(folder, monkeypatch):
    first = Database(folder)
    await DatabaseRecords(first).put("s", "ann", {"a": b"kept"}, 3600)
    await first.close()

    db = Database(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # A file's mode would not bind root.
        assert await DatabaseRecords(db).get("s", "ann", ["a"]) == [b"kept"]
        with pytest.raises(StorageError, match="is read-only"):
            await db.probe()
    await db.probe()
    await db.close()


async def test_a_database_that_is_removed_while_in_use_confirms_nothing(folder):
    db = Database(folder)
    await db.probe()
    (folder / "llmproxy.db").unlink()
    with pytest.raises(StorageError, match="removed or replaced"):
        await db.probe()
    await db.close()


async def test_a_database_that_a_newer_process_migrates_while_in_use_is_left_alone(folder):
    db = Database(folder)
    await db.probe()
    make_newer(folder)
    with pytest.raises(StorageError, match="a newer llmproxy"):
        await db.probe()
    await db.close()
    assert sql(folder, "PRAGMA user_version") == [(len(MIGRATIONS) + 1,)]


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS)))
async def test_a_database_of_any_earlier_version_is_migrated(gateway, backend, folder, version):
    folder.mkdir()
    db = sqlite3.connect(folder / "llmproxy.db", isolation_level=None)
    migrate(db, MIGRATIONS[:version])
    db.execute("INSERT INTO records VALUES (1, 's', 'ann', 'a', 4, 0, 1e12)")
    db.execute("INSERT INTO record_values VALUES (1, ?)", [b"kept"])
    db.close()

    running = await gateway(await backend())
    assert await running.proxy.dispatcher.services.storage.get("s", "ann", ["a"]) == [b"kept"]
    assert await status_of(running, await make_key(running)) == 200
    assert sql(folder, "PRAGMA user_version") == [(len(MIGRATIONS),)]


def test_a_migration_that_fails_changes_nothing():
    db = sqlite3.connect(":memory:", isolation_level=None)
    migrate(db)
    with pytest.raises(sqlite3.OperationalError):
        migrate(db, [*MIGRATIONS, ["DROP TABLE usage"], ["DROP TABLE missing"]])
    assert version_of(db) == len(MIGRATIONS)
    assert db.execute("SELECT count(*) FROM usage").fetchone() == (0,)
    db.close()
