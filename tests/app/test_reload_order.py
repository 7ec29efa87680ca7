"""While a reload waits for its new endpoints, requests see the old config or the new, never a mix."""

import asyncio

from tests.support.proxy import pool_of
from tests.support.waiting import eventually


def held_until(release):
    async def health(received):
        await release.wait()
        await received.reply()

    return health


async def test_new_endpoints_get_no_request_before_their_key_is_in_use(backend, proxy):
    release = asyncio.Event()
    old, new = await backend("a", api_key="one"), await backend("a", api_key="two")
    slow = await backend("slow", api_key="two", health=held_until(release))
    gateway = await proxy(old, pool={"api_key": "one"})
    reload = asyncio.create_task(gateway.reload(pools={"default": pool_of(new, slow, api_key="two")}))
    await eventually(lambda: sum(poll.target == "/v1/models" for poll in new.polls) > 1)
    assert {await gateway.served_by(str(number)) for number in range(20)} == {"a"}
    assert (len(old.requests), new.requests) == (20, [])
    release.set()
    await reload
    assert {await gateway.served_by(str(number)) for number in range(40)} == {"a", "slow"}
    assert len(old.requests) == 20


async def test_a_revoked_key_does_not_wait_for_a_slow_endpoint(backend, proxy):
    release = asyncio.Event()
    a, slow = await backend("a"), await backend("slow", health=held_until(release))
    gateway = await proxy(a, auth={"keys": [{"name": "team", "key": "old"}]})
    config = {"pools": {"default": pool_of(a, slow)}, "auth": {"keys": [{"name": "team", "key": "new"}]}}
    reload = asyncio.create_task(gateway.reload(**config))
    await eventually(lambda: slow.polls)
    assert (await gateway.chat(headers={"x-api-key": "old"})).status == 401
    release.set()
    await reload


async def test_a_renamed_endpoint_serves_on_with_its_cache(backend, proxy):
    a = await backend("before")
    gateway = await proxy(a)
    await gateway.chat("x" * 2000)
    a.name = "after"
    await gateway.reload(pools={"default": pool_of(a)})
    assert gateway.endpoint("after").prefixes.size > 2000
    assert await gateway.served_by() == "after"
