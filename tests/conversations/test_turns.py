"""A conversation goes on through engines that remember nothing."""

import asyncio
import json
from contextlib import suppress

import aiohttp
import pytest

from tests.conversations.talk import KEYS, ON, Caller, engine, event, events_in, opening, reply_to, user
from tests.gateway.wire import IN_ORDER
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
async def test_a_follow_up_gets_all_earlier_items_but_no_instructions(keeping, stream):
    client, server = await keeping()
    first = await client.say("One", instructions="Be brief.", stream=stream)
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "é"}
    second = await client.say([result], first, stream=stream)
    third = await client.say("Three", second, stream=stream, model=None)

    history = [user("One"), *first["output"], result, *second["output"], user("Three")]
    assert server.requests[-1].json == {"model": "m", "stream": stream, "store": False, "input": history}
    assert (third["store"], third["previous_response_id"]) == (True, second["id"])
    assert await client.call("GET", third) == (200, third)


async def test_a_stream_names_its_previous_response_from_the_start_and_claims_nothing_yet(keeping):
    client, _ = await keeping()
    first = await client.say()
    created = events_in(await (await client.post("Two", first, stream=True)).text())[0]["response"]
    assert created["previous_response_id"] == first["id"]
    assert "store" not in created


@both_ways
async def test_store_false_keeps_nothing_but_may_follow_up(keeping, stream):
    client, server = await keeping()
    first = await client.say()
    before = await client.sizes()
    alone = await client.say(store=False, stream=stream)
    second = await client.say("Two", first, store=False, stream=stream)

    assert len(server.requests[-1].json["input"]) == 5
    assert (second["store"], second["previous_response_id"]) == (False, first["id"])
    assert (await client.has(alone), await client.has(second), await client.sizes()) == (False, False, before)


async def test_references_are_replaced_by_their_items(keeping):
    client, server = await keeping()
    first = await client.say("One")
    [asked] = (await client.call("GET", first, "/input_items"))[1]["data"]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]

    await client.say([{"id": asked["id"]}, *references, user("Two")])
    assert server.requests[-1].json["input"] == [user("One"), *first["output"], user("Two")]
    unknown = await client.post([{"type": "item_reference", "id": "msg_0"}])
    assert (unknown.status, (await unknown.json())["error"]["code"]) == (404, "item_not_found")


async def test_counting_tokens_takes_the_history_too(keeping):
    client, server = await keeping()
    first = await client.say("One")
    await client.post("Two", first, path="/input_tokens")
    assert server.requests[-1].json == {"model": "m", "input": [user("One"), *first["output"], user("Two")]}


async def test_the_report_of_a_tool_that_the_engine_ran_is_not_sent_back(keeping):
    async def script(received):
        await received.reply(reply_to(received.json, output=[{"type": "mcp_call", "id": "mcp_1"}]))

    client, server = await keeping(script=script)
    await client.say("Two", await client.say("One"))
    assert server.requests[-1].json["input"] == [user("One"), user("Two")]


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_input_items_come_in_pages(keeping, order):
    client, _ = await keeping()
    first = await client.say([user("a") | {"id": "twice"}, user("b") | {"id": "twice"}])
    second = await client.say("c", first)
    pages, after = [], ""
    while not pages or pages[-1]["has_more"]:
        pages.append(
            (await client.call("GET", second, f"/input_items?limit=2&order={order}&after={after}"))[1]
        )
        after = pages[-1]["last_id"]

    items = [item for page in pages for item in page["data"]][:: 1 if order == "asc" else -1]
    assert len(pages) == 3
    assert [item["id"] for item in items[2:5]] == [item["id"] for item in first["output"]]
    assert [items[n]["content"] for n in (0, 1, 5)] == [
        [{"type": "input_text", "text": text}] for text in "abc"
    ]


@pytest.mark.parametrize(
    ("method", "rest", "status"),
    [
        ("GET", "/input_items?limit=0", 400),
        ("GET", "/input_items?order=up", 400),
        ("GET", "/input_items?after=none", 404),
        ("GET", "?stream=true", 400),
        ("POST", "/cancel", 400),
    ],
)
async def test_what_cannot_be_done_with_a_response_is_refused(keeping, method, rest, status):
    client, _ = await keeping()
    assert (await client.call(method, await client.say(), rest))[0] == status


async def test_another_key_finds_nothing(keeping):
    ann, server = await keeping("ann", auth=KEYS)
    bob, made = Caller(ann.gateway, "bob"), await ann.say()

    for method, rest in (("GET", ""), ("DELETE", ""), ("GET", "/input_items"), ("POST", "/cancel")):
        assert (await bob.call(method, made, rest))[0] == 404
    assert (await bob.post("Two", made)).status == 404
    assert (await bob.post([{"id": made["output"][1]["id"]}])).status == 404
    assert (await ann.has(made), len(server.requests)) == (True, 1)


@both_ways
async def test_a_follow_up_is_retried_and_falls_back_to_an_external_pool(backend, proxy, stream):
    own, other, outside = [await backend(name, script=engine) for name in "abc"]
    pools = {"own": pool_of(own, other, scheduler=IN_ORDER), "outside": pool_of(outside, external=True)}
    models = {
        "chat": {"pool": "own", "targets": [{"name": "m"}], "fallbacks": [{"name": "big", "pool": "outside"}]}
    }
    client = Caller(await proxy(pools=pools, models=models, responses=ON))
    last = await client.say(model="chat", stream=stream)

    for lost, heir, model, length in ((own, other, "m", 5), (other, outside, "big", 9)):
        await lost.stop()
        last = await client.say("More", last, model=None, stream=stream)
        sent = heir.requests[-1].json
        assert (sent["model"], sent["store"], len(sent["input"]), last["store"]) == (
            model,
            False,
            length,
            True,
        )


@pytest.mark.parametrize("cuts", ["e6", "e6 e6", "e12"])
async def test_a_resumed_stream_is_stored_whole(cutting, cuts):
    gateway, _ = await cutting(responses=ON)
    client, options = Caller(gateway), {"max_output_tokens": 8, "stream": True}
    first = await client.say("One", **options)
    uncut = await client.say("Two", first, **options)
    await client.call("DELETE", uncut)
    resumed = await client.say("Two", first, headers={"X-Cuts": cuts}, **options)

    await gateway.until_metric("llmproxy_resumes_total", len(cuts.split()), result="resumed")
    assert resumed["output"][0]["content"][0]["text"] == uncut["output"][0]["content"][0]["text"]
    assert (resumed["store"], resumed["previous_response_id"]) == (True, first["id"])
    assert await client.call("GET", resumed) == (200, resumed)


@pytest.mark.parametrize("ending", ["cut", "failed", "cancelled"])
async def test_a_stream_that_ends_badly_is_not_stored(keeping, ending):
    async def script(received):
        response = reply_to(received.json, status=ending)
        await received.start_stream()
        await received.send(*opening(response))
        if ending == "cut":
            return received.close()
        await received.send(event(ending, response=response))
        return await received.end_stream()

    client, _ = await keeping(script=script, pool={"resume": {"enabled": False}})
    reply, lines = await client.post(stream=True), []
    with suppress(aiohttp.ClientPayloadError):
        async for line in reply.content:
            lines.append(line.decode())
    events = events_in("".join(lines))

    assert events[-1]["type"] == ("response.failed" if ending == "failed" else "error")
    assert not any(each.get("response", {}).get("store") for each in events)
    assert await client.sizes() == {}


@both_ways
async def test_a_response_is_stored_before_its_end_is_sent(keeping, monkeypatch, stream):
    client, _ = await keeping()
    storage, entered, may_write = (
        client.gateway.proxy.dispatcher.services.storage,
        asyncio.Event(),
        asyncio.Event(),
    )
    put = storage.put

    async def slow_put(*arguments, **options):
        entered.set()
        await may_write.wait()
        await put(*arguments, **options)

    async def until_its_end():
        async for line in (await client.post(stream=stream)).content:
            if b'"completed"' in line:
                return

    monkeypatch.setattr(storage, "put", slow_put)
    reading = asyncio.create_task(until_its_end())
    await entered.wait()
    await client.say(store=False)
    assert not reading.done()
    may_write.set()
    await reading


async def test_a_background_response_stays_with_its_engine(sim, proxy):
    client = Caller(await proxy(await sim("a"), await sim("b"), responses=ON, auth=KEYS), "ann")
    first = await client.say("One " * 100, max_output_tokens=4)
    started = await client.say("Two", first, background=True, max_output_tokens=4)

    async def finished():
        return (await client.call("GET", started))[1]["usage"]

    assert (await eventually(finished))["input_tokens"] > first["usage"]["input_tokens"]
    third = await client.say("Three", started, max_output_tokens=4)
    assert third["usage"]["input_tokens"] > (await finished())["input_tokens"]
    assert await client.has(third)


async def test_while_it_is_off_the_404_names_the_setting(backend, proxy):
    server = await backend(script=engine)
    client = Caller(await proxy(server))
    made = await client.say()
    for status, body in (
        (404, await (await client.post("Two", made)).json()),
        await client.call("GET", made),
    ):
        assert (status, body["error"]["code"]) == (404, "response_not_found")
        assert "responses.store" in body["error"]["message"]
    assert ("store" in server.requests[0].json, await client.sizes()) == (False, {})


async def test_text_that_only_pythons_json_takes_is_kept(keeping):
    client, server = await keeping()
    await client.say("Two", await client.say("half \ud83d"))
    assert server.requests[-1].json["input"][0] == user("half \ud83d")


@pytest.mark.parametrize(
    "body", [b"[]", b"{", b'{"input": [{"type": "item_reference"}]}', b'{"input": [{"id": 1}]}']
)
async def test_a_bad_body_is_the_clients_fault(keeping, body):
    client, _ = await keeping()
    assert (await client.gateway.http.post("/v1/responses", data=body)).status in (400, 404)


@pytest.mark.parametrize("body", [b"{", b"[]", b"{}", b'{"id": "r", "output": 1}'])
async def test_an_odd_reply_passes_and_claims_nothing(keeping, body):
    client, _ = await keeping(script=lambda received: received.reply(body))
    got = await (await client.post()).read()
    assert got == body or json.loads(got) == json.loads(body) | {"store": False}
    assert await client.sizes() == {}


async def test_a_large_history_goes_on_up_to_the_limit_of_a_body(keeping):
    client, server = await keeping(limits={"max_body": "4MiB"})
    text = "word " * 600_000
    second = await client.say("Two", await client.say(text))

    assert server.requests[-1].json["input"][0] == user(text)
    refused = await client.post(text, second)
    assert (refused.status, "history" in (await refused.json())["error"]["message"]) == (413, True)


async def test_a_follow_up_may_bring_no_input(keeping):
    client, server = await keeping()
    first = await client.say("One")
    await client.say([], first)
    assert server.requests[-1].json["input"] == [user("One"), *first["output"]]
