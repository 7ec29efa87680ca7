"""What `metering.exact` and `auth.separate_caches` change, and what they leave alone."""

import asyncio
import json

import pytest

from llmproxy.protocol import rewrite
from tests.gateway.wire import CHAT, replying
from tests.support.backend import DONE, event
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, key, metered, sent_by, usage_rows

USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":11,"completion_tokens":5}}\n\n'
SALTED = {"keys": [key("a"), key("b")]}


async def reporting_if_asked(received):
    is_asked = received.json.get("stream_options", {}).get("include_usage")
    await received.stream(event('"prompt_tokens"'), event("!", "stop"), *[USAGE] * bool(is_asked), DONE)


async def test_without_exact_metering_a_keys_body_is_untouched(proxy, backend):
    server = await backend()
    gateway = await proxy(server, auth=auth(tokens_per_minute=10_000), metering={"exact": False})
    body = json.dumps(chat_body(stream=True), indent=1).encode()
    await gateway.http.post(CHAT, data=body, headers=TEAM)
    assert server.requests[0].body == body


@pytest.mark.parametrize("options", [None, {"include_usage": False}, {"include_usage": True}])
async def test_exact_usage_reaches_only_a_client_that_asked(with_admin, backend, options):
    gateway = await with_admin(await backend(script=reporting_if_asked), metering={"exact": True})
    reply = await gateway.open_chat(stream=True, stream_options=options)
    usage = USAGE if options and options["include_usage"] else b""
    assert await reply.read() == event('"prompt_tokens"') + event("!", "stop") + usage + DONE
    assert list((await metered(gateway)).values()) == [1, 11, 0, 5, 0]


async def test_a_key_hits_its_own_cache_and_not_anothers(with_admin, sim):
    gateway = await with_admin(sim, auth=SALTED)
    for name in "aab":
        await gateway.chat("word" * 500, headers=sent_by(name))
    await metered(gateway, 3)
    assert [row["cached_tokens"] > 0 for row in await usage_rows(gateway)] == [True, False]


@pytest.mark.parametrize(
    ("settings", "groups", "caches"),
    [
        ({}, {"a": None}, [None]),
        ({"separate_caches": True}, {"a": None}, [0]),
        ({}, {"a": None, "b": None}, [0, 1]),
        ({"separate_caches": False}, {"a": None, "b": "g"}, [None, None]),
        ({}, {"a": None, "b": "a", "c": "a", "d": "other"}, [0, 1, 1, 3]),
    ],
)
async def test_which_keys_share_a_cache(proxy, backend, settings, groups, caches):
    server = await backend()
    keys = [key(name, cache_group=group) for name, group in groups.items()]
    gateway = await proxy(server, auth={"keys": keys, **settings})
    for name in groups:
        await gateway.chat(headers=sent_by(name))
    salts = [received.json.get("cache_salt") for received in server.requests]
    assert [salt and salts.index(salt) for salt in salts] == caches


@pytest.mark.parametrize("own_salt", ["", ', "cache_salt": "mine"'])
async def test_a_salt_and_an_alias_take_no_second_parse(proxy, backend, monkeypatch, own_salt):
    monkeypatch.delattr(rewrite, "_parse_and_edit")
    server = await backend()
    gateway = await proxy(server, auth=SALTED, models={"m": {"aliases": ["everyday"]}})
    body = f'\ufeff{{"model": "everyday", "seed": NaN{own_salt} }}\n'.encode()
    assert (await gateway.http.post(CHAT, data=body, headers=sent_by("a"))).status == 200
    sent = server.requests[0]
    assert sent.body.startswith('\ufeff{"model": "m", "seed": NaN'.encode())
    assert sent.body.count(b"cache_salt") == 1
    assert len(sent.json["cache_salt"]) == 64


async def test_an_id_for_media_names_only_the_keys_own(proxy, backend):
    server = await backend()
    gateway = await proxy(server, auth=SALTED)
    image = {"type": "image_url", "image_url": None, "uuid": "scan-1"}
    call = {"type": "tool_use", "input": {"uuid": "scan-1"}}
    for name in "aab":
        await gateway.chat([image, call], headers=sent_by(name))
    sent = [received.json["messages"][0]["content"] for received in server.requests]
    first, again, other = (parts[0]["uuid"] for parts in sent)
    assert first == again != other
    assert [parts[1] for parts in sent] == [call] * 3


async def test_nesting_just_within_the_limit_is_no_fault_of_ours(proxy, backend):
    gateway = await proxy(await backend(), auth=SALTED)
    deep = "[" * 1010 + "]" * 1010
    media = f'{{"model": "m", "messages": [{{"role": "user", "content": [{{"uuid": "1", "x": {deep}}}]}}]}}'
    for path, body in ((CHAT, media), ("/v1/responses", f'{{"model": "m", "input": "", "store": {deep}}}')):
        assert (await gateway.http.post(path, data=body, headers=sent_by("a"))).status in (200, 400)


async def test_a_key_that_a_reload_adds_has_its_own_cache_while_the_reload_still_polls(proxy, backend):
    server, silent = await backend(), await asyncio.start_server(lambda *_: None, "127.0.0.1")
    gateway = await proxy(server, auth={"keys": SALTED["keys"][:1]})
    pool = pool_of(server)
    pool["discovery"][0]["endpoints"].append(f"127.0.0.1:{silent.sockets[0].getsockname()[1]}")
    reload = asyncio.create_task(gateway.reload(pools={"default": pool}, auth={"keys": SALTED["keys"]}))

    async def is_admitted():
        return (await gateway.chat(headers=sent_by("b"))).status == 200

    await eventually(is_admitted)
    assert server.requests[-1].json["cache_salt"]
    silent.close()
    reload.cancel()


async def test_a_client_cannot_choose_another_keys_salt(proxy, backend):
    server = await backend()
    gateway = await proxy(server, auth=SALTED)
    await gateway.chat(headers=sent_by("a"))
    salt = server.requests[0].json["cache_salt"]
    await gateway.chat(headers=sent_by("b"), cache_salt=salt)
    twice = json.dumps(chat_body(cache_salt=salt))[:-1] + f', "cache\\u005fsalt": "{salt}"}}'
    await gateway.http.post(CHAT, data=twice, headers=sent_by("b"))
    assert [received.json["cache_salt"] == salt for received in server.requests] == [True, False, False]


async def test_routing_predicts_no_hit_across_keys_even_on_a_fallback(proxy, backend):
    pools = {
        "main": pool_of(await backend("a", script=replying(429))),
        "spare": pool_of(await backend("b", models=["small"])),
    }
    models = {"m": {"pool": "main", "fallbacks": [{"name": "small", "pool": "spare"}]}}
    gateway = await proxy(pools=pools, models=models, auth=SALTED)
    predicted = []
    for name in "aab":
        await gateway.chat("word" * 500, headers=sent_by(name))
        predicted.append(next(gateway.proxy.recorder.recent.newest_first()).predicted_cached > 0)
    assert predicted == [False, True, False]


@pytest.mark.parametrize("model", ["theirs", "m"], ids=["directly", "as a fallback"])
async def test_an_external_pool_gets_no_amendment(proxy, backend, model):
    ours, theirs = await backend("a", script=replying(503)), await backend("b")
    pools = {"main": pool_of(ours), "provider": pool_of(theirs, external=True)}
    models = {
        "m": {"pool": "main", "fallbacks": [{"name": "theirs", "pool": "provider"}]},
        "theirs": {"pool": "provider"},
    }
    gateway = await proxy(pools=pools, models=models, auth=SALTED, metering={"exact": True})
    await gateway.chat(model=model, stream=True, headers=sent_by("a"))
    assert theirs.requests[0].json == chat_body(model="theirs", stream=True)
    assert all({"cache_salt", "stream_options"} <= received.json.keys() for received in ours.requests)
