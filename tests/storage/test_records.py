"""One suite for every home of the records."""

import time

import pytest

from llmproxy.cluster.records import StoreRecords
from llmproxy.cluster.store import Store
from llmproxy.config.schema import State
from llmproxy.storage import StorageError
from llmproxy.storage.database import Database
from llmproxy.storage.records import DatabaseRecords
from tests.support.waiting import eventually

HOUR = 3600


@pytest.fixture(params=["memory", "folder", "store"])
async def storage(request, tmp_path, valkey):
    if request.param == "store":
        home = Store(State(url=(await valkey()).url))
        await home.start()
        yield StoreRecords(home)
    else:
        home = Database(tmp_path / "data" if request.param == "folder" else None)
        yield DatabaseRecords(home)
    await home.close()


async def names(storage, owner="ann", limit=10, skip=0):
    return [each.name for each in await storage.oldest("s", owner, limit, skip)]


async def test_a_record_is_found_only_by_its_space_owner_and_name(storage):
    await storage.put("s", "ann", {"a:b": b"\0\xff", "é": b""}, HOUR)
    await storage.put("s", "", {"a:b": b"open"}, HOUR)

    assert await storage.get("s", "ann", ["é", "missing", "a:b", "é"]) == [b"", None, b"\0\xff", b""]
    assert await storage.get("s", "", ["a:b"]) == [b"open"]
    assert await storage.get("s", "ann:a", ["b"]) == [None]
    assert await storage.get("t", "ann", ["a:b"]) == [None]
    assert await storage.get("s", "ann", []) == []


async def test_sizes_follow_puts_and_deletes(storage):
    await storage.put("s", "ann", {"a": b"123", "b": b"45", "empty": b""}, HOUR)
    await storage.put("s", "bob", {"a": b"1"}, HOUR)
    await storage.put("s", "ann", {"a": b"1234567"}, HOUR)
    assert await storage.sizes("s") == {"ann": 9, "bob": 1}

    await storage.delete("s", "bob", ["a", "b"])
    await storage.delete("s", "ann", ["b", "empty"])
    assert await storage.sizes("s") == {"ann": 7}
    assert await storage.get("s", "ann", ["a", "b"]) == [b"1234567", None]
    assert await storage.sizes("t") == {}


async def test_records_are_listed_by_when_they_were_last_put_or_renewed(storage):
    await storage.put("s", "ann", {"z": b"1", "y": b"22"}, HOUR)
    await storage.put("s", "ann", {"x": b"333"}, HOUR)
    assert await names(storage) == ["y", "z", "x"]

    await storage.put("s", "ann", {"w": b""}, HOUR, renew=["y", "missing"])
    assert await names(storage) == ["z", "x", "w", "y"]
    [listed] = await storage.oldest("s", "ann", 1, skip=1)
    assert listed == ("x", 3, pytest.approx(time.time(), abs=60))
    assert await names(storage, "bob") == []


async def test_a_record_expires_unless_it_is_renewed(storage):
    await storage.put("s", "ann", {"brief": b"1", "renewed": b"22"}, 0.3)
    await storage.put("s", "ann", {}, HOUR, renew=["renewed"])

    async def has_expired():
        return await storage.get("s", "ann", ["brief"]) == [None] and await names(storage) == ["renewed"]

    await eventually(has_expired)
    await storage.put("s", "ann", {}, HOUR, renew=["brief"])
    assert await storage.get("s", "ann", ["brief", "renewed"]) == [None, b"22"]
    assert await storage.sizes("s") == {"ann": 2}


async def test_records_never_fill_the_store(valkey):
    store = Store(State(url=(await valkey("maxmemory 8mb")).url))
    await store.start()
    storage = StoreRecords(store)
    with pytest.raises(StorageError, match="maxmemory"):
        for number in range(100):
            await storage.put("s", "ann", {str(number): bytes(100_000)}, HOUR)
    assert await store.run(("SET", "other", "1"))

    await storage.delete("s", "ann", await names(storage, limit=20))
    await storage.put("s", "ann", {"new": b"1"}, HOUR)
    await store.close()
