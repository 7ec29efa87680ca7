"""What is kept, for how long, and at whose cost."""

import asyncio

import pytest

from llmproxy.conversations.records import SPACE
from tests.conversations.talk import KEYS, ON, Caller, engine, user
from tests.support.proxy import pool_of
from tests.support.waiting import eventually


@pytest.fixture(params=["folder", "store"])
async def home(request, tmp_path, valkey):
    if request.param == "store":
        return {"state": {"url": (await valkey()).url}}
    return {"data_dir": str(tmp_path / "data")}


async def chain(client, turns, text="", last=None):
    made = []
    for number in range(turns):
        made.append(last := await client.say(f"{number} {text}", last))
    return made


@pytest.mark.parametrize("way", ["previous_response_id", "resent", "references"])
async def test_storage_grows_with_the_turns(keeping, way):
    client, server = await keeping()
    sizes, history, last = [], [], None
    for number in range(48):
        asked = user(f"{number} {'word ' * 400}")
        if way == "previous_response_id":
            last = await client.say([asked], last)
        else:
            output = (await client.say([*history, asked]))["output"]
            resent = [
                {"id": item["id"]} if way == "references" else item | {"status": None} for item in output
            ]
            history += [asked, *resent]
        sizes.append((await client.sizes())[""])

    assert len(server.requests[-1].json["input"]) == 4 * 48 - 3
    assert sizes[47] < 3.3 * sizes[15]


@pytest.mark.parametrize("is_asked", [False, True])
async def test_the_engines_copy_of_the_prompt_is_not_kept(sim, proxy, is_asked):
    client = Caller(await proxy(await sim("a"), responses=ON))
    made = await client.say(max_output_tokens=16, enable_response_messages=is_asked)
    assert bool(made["input_messages"]) == is_asked
    assert await client.call("GET", made) == (200, made | {"input_messages": None, "output_messages": None})


async def test_deleting_leaves_later_responses_whole_and_in_the_end_nothing(keeping, home):
    client, server = await keeping(**home)
    first, second, third = await chain(client, 3)
    fork = await client.say("Fork", first)

    assert await client.call("DELETE", first) == (
        200,
        {"id": first["id"], "object": "response", "deleted": True},
    )
    assert [(await client.call(method, first))[0] for method in ("GET", "DELETE")] == [404, 404]
    assert (await client.post("More", first)).status == 404
    for gone, kept, length in ((second, third, 13), (third, fork, 9)):
        await client.call("DELETE", gone)
        await client.say("More", kept, store=False)
        assert len(server.requests[-1].json["input"]) == length
    await client.call("DELETE", fork)
    assert await client.sizes() == {}


async def test_a_response_whose_history_is_deleted_while_it_runs_is_whole(keeping):
    async def script(received):
        if received.json.get("user"):
            await client.call("DELETE", first)
        await engine(received)

    client, server = await keeping(script=script)
    first = await client.say("One")
    second = await client.say("Two", first, user="deletes")
    await client.say("Three", second)
    assert server.requests[-1].json["input"][:5] == [user("One"), *first["output"], user("Two")]


@pytest.mark.parametrize("count", [8, 24])
async def test_responses_to_one_prompt_at_once_do_not_depend_on_each_other(keeping, count):
    client, server = await keeping()
    *others, last = await asyncio.gather(*(client.say("Same") for _ in range(count)))
    await asyncio.gather(*(client.call("DELETE", each) for each in others))
    await client.say("Two", last)
    assert server.requests[-1].json["input"] == [user("Same"), *last["output"], user("Two")]


async def test_a_response_expires_but_not_the_history_of_a_later_one(keeping):
    client, server = await keeping(responses={"keep": "1s"})
    first = await client.say("One")
    await client.gateway.reload(pools={"default": pool_of(server)}, responses=ON)
    second = await client.say("Two", first)

    async def has_expired():
        return not await client.has(first)

    await eventually(has_expired)
    await client.say("Three", second)
    assert server.requests[-1].json["input"][0] == user("One")


async def test_a_key_that_fills_the_storage_loses_only_its_own_oldest(keeping, home):
    bob, server = await keeping("bob", {"max_storage": 100_000}, auth=KEYS, **home)
    ann, bobs = Caller(bob.gateway, "ann"), await bob.say()
    opening = last = await ann.say("Opening")
    singles = []
    for number in range(12):
        singles.append(await ann.say(f"{number} {'word ' * 3000}"))
        last = await ann.say("More", last)
        assert sum((await ann.sizes()).values()) <= 100_000

    assert [await ann.has(each) for each in (opening, singles[0], singles[-1])] == [False, False, True]
    assert await bob.has(bobs)
    await ann.say("End", last)
    assert server.requests[-1].json["input"][0] == user("Opening")


@pytest.mark.parametrize("words", [14_000, 30_000])
async def test_a_response_beyond_its_keys_share_says_that_it_is_not_stored(keeping, words):
    bob, _ = await keeping("bob", {"max_storage": 100_000}, auth=KEYS)
    ann, bobs = Caller(bob.gateway, "ann"), await bob.say("word " * 8000)
    large = await ann.say("word " * words)
    assert (large["store"], await ann.has(large), await bob.has(bobs)) == (False, False, True)


async def test_a_history_with_a_part_missing_is_not_found(keeping):
    client, _ = await keeping()
    storage = client.gateway.proxy.dispatcher.services.storage
    first = await client.say()
    early = [each.name for each in await storage.oldest(SPACE, "", 100)]
    second = await client.say("Two", first)
    await storage.delete(SPACE, "", early)
    assert (await client.post("Three", second)).status == 404


async def test_replicas_go_on_with_each_others_conversations(keeping, valkey):
    state = {"url": (await valkey()).url}
    (one, _), (other, server) = await keeping(state=state), await keeping(state=state)
    last = None
    for client in (one, other) * 2:
        last = await client.say("More", last, stream=True)
    assert len(server.requests[-1].json["input"]) == 13


@pytest.mark.parametrize("stream", [False, True])
async def test_with_a_full_disk_replies_flow_and_say_that_they_are_not_stored(keeping, tmp_path, stream):
    client, _ = await keeping(data_dir=str(tmp_path / "data"))
    first = await client.say()
    await client.gateway.proxy._database.write(lambda db: db.execute("PRAGMA max_page_count = 1").close())
    second = await client.say("word " * 10_000, first, stream=stream)
    assert (second["store"], await client.has(second), await client.has(first)) == (False, False, True)


async def test_while_the_store_is_down_only_follow_ups_are_refused(keeping, valkey):
    store = await valkey()
    client, _ = await keeping(state={"url": store.url})
    first = await client.say()
    store.kill()

    assert (await client.say("Other"))["store"] is False
    refused = await client.post("Two", first)
    assert (refused.status, (await refused.json())["error"]["code"]) == (503, "storage_unavailable")


async def test_a_turn_of_many_pieces_passes_through_real_workers(backend, with_workers):
    server = await backend(script=engine)
    one, other = map(Caller, await (await with_workers(server, responses=ON)).client_of_each())
    text = "word " * 400_000
    second = await other.say("Two", await one.say(text, stream=True))
    assert second["store"]
    assert server.requests[-1].json["input"][0] == user(text)
