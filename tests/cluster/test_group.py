"""Members, questions and tables, over a real store."""

from tests.support.waiting import eventually


async def joined(fleet, count):
    replicas = [(await fleet.replica()).proxy.replica for _ in range(count)]
    await eventually(lambda: all(len(each.members) == count - 1 for each in replicas))
    return replicas


async def test_a_question_gathers_answers_and_names_who_gave_none(fleet):
    asker, willing, unable = await joined(fleet, 3)

    async def shout(data):
        return data.upper()

    willing.group.answer("shout", shout)
    answers = await asker.group.ask("shout", b"two\nlines", timeout=30)
    assert answers.by_member == {willing.store.replica_id: b"TWO\nLINES"}
    assert answers.silent == [unable.store.replica_id]


async def test_a_note_reaches_the_others_and_a_member_that_stops_is_forgotten(fleet):
    first, second = await joined(fleet, 2)
    heard = []
    for replica in (first, second):
        replica.group.listen("news", heard.append)
    await first.group.tell("news", b"hello")
    await first.close()
    await eventually(lambda: heard and not second.members)
    assert heard == [b"hello"]


async def test_a_table_reaches_all_at_once_and_those_who_start_later(fleet):
    first, second = (each.tables["drains"] for each in await joined(fleet, 2))
    assert await first.set("a", {"by": "me"})
    assert await first.set("b", True)
    assert await second.remove("b")
    assert first.values == second.values == {"a": {"by": "me"}}
    assert (await fleet.replica()).proxy.replica.tables["drains"].values == {"a": {"by": "me"}}


async def test_changes_made_while_the_store_was_away_are_merged(fleet):
    first, second = (each.tables["drains"] for each in await joined(fleet, 2))
    await first.set("kept", 1)
    await first.set("removed", 1)
    fleet.store.kill()
    assert not await first.remove("removed")
    assert not await second.set("added", 2)
    await fleet.store.start()
    await eventually(lambda: first.values == second.values == {"kept": 1, "added": 2})
