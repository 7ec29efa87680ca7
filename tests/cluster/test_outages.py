import asyncio
from time import monotonic

import pytest

from llmproxy.cluster import outbox
from llmproxy.fleet.health import State
from llmproxy.sessions import Binding, state_key
from tests.cluster.fleet import create_response, home, stored_name
from tests.support.waiting import eventually

UP = "llmproxy_state_up"
BRIEF = {"timeout": "100ms"}


def bind_many(replica, count, endpoint="a"):
    for number in range(count):
        binding = Binding("m", "default", "m", endpoint)
        replica.proxy.sessions.bind(state_key("", f"s{number}"), binding, [], False, monotonic())


async def until_sessions_stored(fleet, count):
    async def stored():
        return len(await fleet.store.names("*:session:*")) == count

    await eventually(stored)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_replicas_carry_on_alone_and_rejoin(fleet, fault):
    first, second = await fleet.pair(state=BRIEF)
    response, owner = await create_response(first)
    before = await first.served_by(session="before")
    await eventually(lambda: home(second, "before"))

    getattr(fleet.store, fault)()
    await asyncio.gather(*(each.served_by(session=f"new-{n}") for n in range(10) for each in (first, second)))
    for replica in (first, second):
        await replica.until_metric(UP, 0)
    assert await second.served_by(session="before") == before
    assert (await create_response(second, previous_response_id=response))[1] == owner
    during = await first.served_by(session="during")
    await eventually(lambda: "routes alone" in first.log)
    assert await first.metric("llmproxy_state_errors_total") > 0

    await fleet.store.start() if fault == "kill" else fleet.store.thaw()
    await eventually(lambda: home(second, "during") == during)
    await fleet.until_stored("response", response)
    for replica in (first, second):
        await replica.until_metric(UP, 1)
        await replica.until_metric("llmproxy_state_peers", 1)


async def test_only_an_unknown_id_waits_for_the_store(fleet):
    replica = await fleet.replica(state={"timeout": "1h"})
    await replica.chat(session="known")
    response, _ = await create_response(replica)
    fleet.store.freeze()
    waiting = asyncio.create_task(replica.served_by(session="unknown"))
    await replica.served_by(session="known")
    await replica.served_by()
    await create_response(replica, previous_response_id=response)
    assert not waiting.done()
    fleet.store.thaw()
    await waiting


async def test_a_replica_starts_without_its_store_and_waits_for_nothing(fleet):
    fleet.store.kill()
    replica = await fleet.replica(state={"timeout": "1h"})
    await replica.served_by(session="s")
    await create_response(replica, previous_response_id="resp_unknown")
    assert await replica.metric(UP) == 0
    await fleet.store.start()
    await fleet.until_stored("session", "s")


async def test_an_emptied_store_is_refilled_with_what_is_left_of_each_ttl(fleet):
    replica = await fleet.replica(sessions={"ttl": "1000s"})
    old = Binding("m", "default", "m", "a")
    replica.proxy.sessions.bind(state_key("", "old"), old, [], False, monotonic() - 600)
    bind_many(replica, 600)
    await until_sessions_stored(fleet, 601)
    await fleet.store.client.flushall()
    await until_sessions_stored(fleet, 601)
    assert 300 < await fleet.store.client.ttl(stored_name("session", "old")) <= 400


async def test_a_store_back_from_an_old_snapshot_is_brought_up_to_date(fleet):
    replica = await fleet.replica()

    await fleet.store.client.save()
    await replica.chat(session="s")
    await fleet.until_stored("session", "s")
    fleet.store.kill()
    await fleet.store.start()
    await fleet.until_stored("session", "s")


async def test_a_replica_that_was_cut_off_neither_undoes_nor_misses_a_move(fleet):
    client = fleet.store.client
    await client.execute_command("ACL", "SETUSER", "cut", "on", ">pw", "~*", "+@all")
    cut = await fleet.replica(state={"url": fleet.store.url.replace("//", "//cut:pw@"), **BRIEF})
    other = await fleet.replica()
    before = await other.served_by(session="s")
    await eventually(lambda: home(cut, "s"))
    await client.execute_command("ACL", "SETUSER", "cut", "off")
    await client.execute_command("CLIENT", "KILL", "USER", "cut")
    await cut.until_metric(UP, 0)
    await cut.chat(session="s")  # stays in its outbox

    other.proxy.pools[0].override(other.endpoint(before), "test", State.DRAINING)
    after = await other.served_by(session="s")
    await eventually(lambda: not other.proxy.replica.routing.outbox)
    await client.xtrim("llmproxy:v1:events", 0, approximate=False)
    for _ in range(100):
        await client.xadd("llmproxy:v1:events", {"from": "busy", "data": '{"v":1}'})
    await client.execute_command("ACL", "SETUSER", "cut", "on")
    await eventually(lambda: home(cut, "s") == after)
    assert home(other, "s") == after
    assert f'"{after}"'.encode() in await client.get(stored_name("session", "s"))


async def test_the_outbox_is_bounded_while_frozen_and_no_session_is_lost(fleet, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_ENTRIES", 50)
    monkeypatch.setattr(outbox, "MAX_PREFIX_EVENTS", 5)
    replica = await fleet.replica(state=BRIEF)
    fleet.store.freeze()
    bind_many(replica, 500)
    for number in range(20):
        await replica.served_by("A prompt. " * 100, session=f"s{number}")
    await replica.until_metric(UP, 0)
    # A batch that was on its way comes back at its own timeout, which may be after the store is known down.
    await eventually(lambda: len(replica.proxy.replica.routing.outbox) == 55)
    fleet.store.thaw()
    await until_sessions_stored(fleet, 500)


async def test_shutdown_flushes(fleet):
    replica = await fleet.replica()
    bind_many(replica, 1000)
    await replica.proxy.replica.close()
    assert len(await fleet.store.names("*:session:*")) == 1000


async def test_shutdown_does_not_hang_on_a_frozen_store(fleet):
    replica = await fleet.replica(state={"timeout": "1h"})
    fleet.store.freeze()
    await replica.served_by()
    await asyncio.wait_for(replica.proxy.close(), 30)


async def test_a_full_store_counts_as_down_until_it_has_room(fleet):
    replica = await fleet.replica()
    await fleet.store.client.config_set("maxmemory", 1)
    await replica.served_by(session="s")
    await eventually(lambda: "maxmemory" in replica.log)
    await fleet.store.client.config_set("maxmemory", 0)
    await fleet.until_stored("session", "s")
