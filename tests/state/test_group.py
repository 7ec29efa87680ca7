"""Members, questions and tables, over a real store."""

import os

from llmproxy.config.schema import State
from llmproxy.state.deployment import GROUP, Deployment
from llmproxy.state.group import Group
from llmproxy.state.local_bus import LocalBus, Wiring
from llmproxy.state.machine import Machine
from llmproxy.state.tables import Tables
from tests.support.waiting import eventually


async def joined(fleet, count):
    replicas = [await fleet.replica() for _ in range(count)]
    deployments = [replica.proxy.deployment for replica in replicas]
    await eventually(lambda: all(len(each.group.others) == count - 1 for each in deployments))
    return deployments


async def test_a_question_gathers_answers_and_names_who_gave_none(fleet):
    asker, willing, unable = (each.group for each in await joined(fleet, 3))

    async def shout(data):
        return data.upper()

    willing.answer("shout", shout)
    answers = await asker.ask("shout", b"two\nlines", timeout=30)
    assert answers.by_member == {willing.member: b"TWO\nLINES"}
    assert answers.silent == [unable.member]


async def test_a_note_reaches_the_others_and_a_member_that_stops_is_forgotten(fleet):
    first, second = (each.group for each in await joined(fleet, 2))
    heard = []
    for group in (first, second):
        group.listen("news", lambda *note: heard.append(note))
    await first.tell("news", b"hello")
    await first.close()
    await eventually(lambda: not second.others)
    assert heard == [(first.member, b"hello")]


async def test_a_table_reaches_all_at_once_and_those_who_start_later(fleet):
    first, second = (each.tables["drains"] for each in await joined(fleet, 2))
    assert await first.set("a", {"by": "me"})
    assert await first.set("b", True)
    assert await second.remove("b")
    assert first.values == second.values == {"a": {"by": "me"}}
    assert (await fleet.replica()).proxy.deployment.tables["drains"].values == {"a": {"by": "me"}}


async def test_changes_made_while_the_store_was_away_are_merged(fleet):
    first, second = (each.tables["drains"] for each in await joined(fleet, 2))
    await first.set("kept", 1)
    await first.set("removed", 1)
    fleet.store.kill()
    assert not await first.remove("removed")
    assert not await second.set("added", 2)
    await fleet.store.start()
    await eventually(lambda: first.values == second.values == {"kept": 1, "added": 2})


async def test_a_supervisor_learns_what_other_replicas_change(fleet):
    """Otherwise it would give each new worker a row that was removed long ago."""
    [other] = await joined(fleet, 1)
    await other.tables["drains"].set("saved", True)
    wiring = Wiring.create(2)
    supervisor, machine = (Machine(LocalBus(wiring, slot, f"machine-{slot}")) for slot in range(2))
    group = Group(GROUP, supervisor.bus.member, [supervisor.bus], is_listed=False)
    kept = Tables(group)["drains"]
    worker = Deployment(State(url=fleet.store.url), machine)
    for part in (supervisor, group, worker):
        await part.start()
    await worker.tables["drains"].set("own", True)
    await eventually(lambda: kept.values == other.tables["drains"].values == {"saved": True, "own": True})
    await other.tables["drains"].remove("own")
    await eventually(lambda: kept.values == {"saved": True})
    for part in (worker, group, supervisor, machine.bus, supervisor.bus):
        await part.close()
    for descriptor in wiring.descriptors:
        os.close(descriptor)
