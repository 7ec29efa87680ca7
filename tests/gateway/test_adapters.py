"""Adapters come and go between two readings of the lists of models."""

import asyncio
from time import monotonic

from llmproxy.fleet.problems import problems_of
from tests.gateway.wire import IN_ORDER, NO_POLLS, error_of, hanging, replying, until_state
from tests.support.backend import answer
from tests.support.waiting import eventually


def listing(root=None):
    return ["m", *([{"id": "policy", "parent": "m", "root": root}] if root else [])]


def listings_of(server):
    return sum(poll.target == "/v1/models" for poll in server.polls)


async def test_an_adapter_is_found_however_many_servers_have_unloaded_it(backend, proxy):
    fleet = [await backend(name, models=listing("/v1")) for name in "abcde"]
    gateway = await proxy(*fleet, pool={"scheduler": IN_ORDER, "monitor": NO_POLLS})
    for server in fleet[:-1]:
        server.models, server.script = listing(), replying(404)
    assert await gateway.served_by(model="policy") == "e"
    fleet[0].script = answer
    assert (await gateway.served_by(), problems_of(gateway.endpoint("a"))) == ("a", [])


async def test_a_configured_name_finds_an_adapter_that_was_just_loaded(backend, proxy):
    a = await backend()
    gateway = await proxy(a, pool={"monitor": NO_POLLS}, models={"chat": {"targets": [{"name": "policy"}]}})
    a.models = listing("/v1")
    assert await gateway.served_by(model="chat") == "a"


async def test_a_flood_of_unknown_names_shares_a_few_listings(backend, proxy):
    a = await backend()
    gateway = await proxy(a, pool={"monitor": NO_POLLS})

    async def ask(number):
        return {await error_of(await gateway.chat(model=f"no-{number}-{turn}")) for turn in range(3)}

    started = monotonic()
    assert await asyncio.gather(*map(ask, range(100))) == [{(404, "model_not_found")}] * 100
    assert listings_of(a) <= 2 + (monotonic() - started) * 4


async def test_a_list_that_hangs_holds_up_neither_an_unknown_name_nor_a_good_request(backend, proxy):
    a = await backend()
    gateway = await proxy(a, pool={"monitor": NO_POLLS | {"timeout": "10m"}})
    a.models = hanging
    for _ in range(2):
        assert await error_of(await gateway.chat(model="unknown")) == (404, "model_not_found")
    assert (await gateway.served_by(), listings_of(a)) == ("a", 2)


async def test_a_session_that_must_move_keeps_its_version_while_any_server_has_it(backend, proxy):
    roots = {"a": "/v1", "b": "/v2", "c": "/v1"}
    a, b, c = [await backend(name, models=listing(root)) for name, root in roots.items()]
    gateway = await proxy(a, b, c, pool={"scheduler": IN_ORDER})
    assert await gateway.served_by(model="policy", session="s") == "a"
    await a.stop()
    assert await gateway.served_by(model="policy", session="s") == "c"
    await c.stop()
    assert await gateway.served_by(model="policy", session="s") == "b"


async def test_an_adapter_that_a_restart_lost_is_named_until_it_is_back(backend, proxy):
    a, b = [await backend(name, models=listing("/v1")) for name in "ab"]
    gateway = await proxy(a, b, pool={"ejection": {"backoff": "50ms"}})
    await a.stop()
    await until_state(gateway, "a", "ejected")
    a.models = b.models = listing()
    await a.start()
    lost = "It restarted and has lost the adapter 'policy'."
    await eventually(lambda: any(text.startswith(lost) for text in problems_of(gateway.endpoint("a"))))
    assert problems_of(gateway.endpoint("b")) == []  # It has only unloaded it.
    a.models = listing("/v1")
    await eventually(lambda: not problems_of(gateway.endpoint("a")))
