"""Replicas that share a real store are operated as one gateway."""

import asyncio
import re
from functools import partial

import pytest

from llmproxy.admin import history
from tests.admin.test_registrations import open_pool, register, states, unregister, until_states
from tests.support.backend import answer, event
from tests.support.proxy import pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, key


async def respond(received):
    """Keeps a stream open after its first token if the prompt is `hold`."""
    if b'"hold"' not in received.body:
        await answer(received)
        return
    await received.start_stream()
    await received.send(event())
    await received.hang()


class Gateway:
    def __init__(self, store, backends, with_admin):
        self.store = store
        self.backends = backends
        self._with_admin = with_admin

    async def replica(self, pool=None):
        pools = {"default": pool or pool_of(*self.backends)}
        return await self._with_admin(pools=pools, state={"url": self.store.url, "timeout": "2s"})

    async def pair(self, pool=None):
        both = [await self.replica(pool), await self.replica(pool)]
        await until_answering(2, *both)
        return both


@pytest.fixture
async def gateway(valkey, backend, with_admin):
    return Gateway(await valkey(), [await backend(name, script=respond) for name in "ab"], with_admin)


async def get(replica, path):
    reply = await replica.admin.get(path)
    assert reply.status == 200, await reply.text()
    return await reply.json()


async def until_answering(count, *replicas):
    async def answering():
        answers = [await get(replica, "/api/endpoints") for replica in replicas]
        return all(each["coverage"]["answered"] == count and not each["partial"] for each in answers)

    await eventually(answering)


async def test_every_replica_gives_the_same_requests_failures_and_status(gateway, llmproxy):
    first, second = both = await gateway.pair()
    await first.chat(headers={"X-Request-Id": "one"})
    await second.chat(model="lama", headers={"X-Request-Id": "two"})
    streams = [await each.open_chat("hold", stream=True) for each in (first, second, second)]
    for replica in both:
        listed = (await get(replica, "/api/decisions"))["decisions"]
        assert len(listed) == 5 and [each["id"] for each in listed[3:]] == ["two", "one"]
        (failure,) = (await get(replica, "/api/decisions?failed=1"))["decisions"]
        assert failure["requested_model"] == "lama"
        fleet = await get(replica, "/api/endpoints")
        assert fleet["pools"][0]["in_flight"] == sum(each["in_flight"] for each in fleet["endpoints"]) == 3
        assert sum(each["requests"] + each["peer_in_flight"] for each in fleet["endpoints"]) == 1

    async def agree(*command):
        """Two calls are made at two moments, so ages differ, and a speed may be new in the second."""
        results = [await llmproxy(*command, "--admin", replica.admin_url) for replica in both]
        ours, theirs = (re.sub(r"[\d.]+ m?s\b", "", text).split() for _, text in results)
        return ours == theirs and results[0][0] == 0

    for command in (["status"], ["explain", "chatcmpl-one"], ["explain", "two"]):
        await eventually(partial(agree, *command), what=command)
    for stream in streams:
        stream.close()


async def test_waits_ages_keys_and_repeats_cover_every_replica(gateway, with_admin, send):
    pools = {"default": pool_of(gateway.backends[0], max_in_flight=1)}
    config = {"state": {"url": gateway.store.url, "timeout": "2s"}, "auth": {"keys": [key()]}}
    here, there = both = [await with_admin(pools=pools, **config) for _ in range(2)]
    await until_answering(2, *both)
    for replica in (here, there, there):
        await replica.chat(model="lama", headers=TEAM)
    stream = await there.open_chat("hold", stream=True, headers=TEAM)
    send(there, 2, headers=TEAM)

    async def shown():
        state = await get(here, "/dashboard/state")
        waiting = (await get(here, "/api/decisions?waiting=1"))["decisions"]
        return (
            (len(waiting), state["verdict"]["load"]["waiting"]) == (2, 2)
            and state["endpoints"][0]["oldest_request_s"]
            and [(each["running"], each["waiting"]) for each in state["keys"]] == [(1, 2)]
            and [each["repeats"] for each in state["failures"]] == [3]
        )

    await eventually(shown)
    stream.close()


async def test_a_drain_reaches_a_replica_without_a_listener_and_waits_for_it(gateway, proxy, llmproxy):
    a, _ = gateway.backends
    first = await gateway.replica(pool_of(a))
    headless = await proxy(a, state={"url": gateway.store.url})
    await until_answering(2, first)
    stream = await headless.open_chat("hold", stream=True)
    drain = ("drain", "a", "--wait", "--admin", first.admin_url)
    code, text = await llmproxy(*drain, "--timeout", "100ms")
    assert code == 1 and "with 1 in flight" in text
    assert (await headless.chat()).status == 503
    stream.close()
    assert (await llmproxy(*drain))[0] == 0
    await first.admin.post("/api/restore?endpoint=a")
    assert await headless.served_by() == "a"


async def test_drains_and_registrations_outlast_every_replica(gateway):
    a, b = gateway.backends
    first, second = await gateway.pair(open_pool(a))
    await register(first, b.url, name="b")
    assert "b" in second.proxy.pools[0].by_name
    await second.admin.post("/api/drain?endpoint=a")
    for replica in (first, second):
        await replica.proxy.close()
    successor = await gateway.replica(open_pool(a))
    assert {await successor.served_by() for _ in range(5)} == {"b"}
    assert await states(successor) == {"a": "draining", "b": "ready"}
    await unregister(successor, "b")
    assert await states(await gateway.replica(open_pool(a))) == {"a": "draining"}


async def test_a_drain_stays_while_any_replica_has_the_endpoint(gateway):
    a, b = gateway.backends
    first, second = await gateway.pair()
    config = {"admin": {"listen": "127.0.0.1:0"}, "state": {"url": gateway.store.url, "timeout": "2s"}}
    drains = second.proxy.replica.tables["drains"]
    await first.admin.post("/api/drain?endpoint=a")
    await first.reload(pools={"default": pool_of(b)}, **config)
    await asyncio.sleep(0.6)  # This gives the first replica the chance to make the drain lapse.
    assert await states(first) == {"a": "draining", "b": "ready"}
    await second.reload(pools={"default": pool_of(b)}, **config)
    await eventually(lambda: not drains.values)
    await second.reload(pools={"default": pool_of(a, b)}, **config)
    assert second.endpoint("a").state == "ready"


async def test_an_entry_stays_while_any_replica_reaches_its_server(gateway):
    _, b = gateway.backends
    pool = open_pool(lapse_after="50ms")
    first, second = await gateway.pair({**pool, "ejection": {"backoff": "1h", "max_backoff": "1h"}})
    await register(first, b.url, name="b")
    await eventually(lambda: first.endpoint("b").state == second.endpoint("b").state == "ready")
    first.endpoint("b").health.eject("no route from here", asyncio.get_running_loop().time())
    first.proxy.pools[0].refresh(first.endpoint("b"))
    await asyncio.sleep(2.2)  # This gives the first replica the chance to make the entry lapse.
    for replica in (first, second):
        (endpoint,) = (await get(replica, "/api/endpoints"))["endpoints"]
        assert "no route from here" in endpoint["problems"][0] and "1 of 2" in endpoint["problems"][0]
    b.health = 503
    await until_states(first)


async def test_a_dead_server_stays_ejected_when_most_processes_never_saw_it_up(gateway):
    first = await gateway.replica()
    gateway.backends[0].health = 503
    await until_states(first, a="ejected", b="ready")
    newer = [await gateway.replica() for _ in range(2)]
    await until_answering(3, *newer)
    assert await states(newer[0]) == {"a": "ejected", "b": "ready"}


async def test_with_the_store_down_answers_say_so_and_a_drain_arrives_later(gateway, llmproxy):
    first, second = await gateway.pair()
    gateway.store.kill()
    await first.until_metric("llmproxy_state_up", 0)
    admin = ("--admin", first.admin_url)
    for command in (["status"], ["explain", "r"], ["drain", "a"]):
        assert (await llmproxy(*command, *admin))[1].count("because the store is down") == 1
    code, text = await llmproxy("drain", "a", "--wait", "--timeout", "100ms", *admin)
    assert code == 1 and "other replicas may not know of the drain" in text
    await gateway.store.start()
    await eventually(lambda: second.endpoint("a").state == "draining", timeout=30)


async def test_the_charts_cover_all_replicas_also_for_one_that_came_later(gateway, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.3)
    both = await gateway.pair()
    for replica in both * 3:
        await replica.chat(stream=True)

    async def until_counted(replica):
        async def counted():
            return (
                sum(point["requests"] for point in (await get(replica, "/dashboard/state"))["history"]) == 6
            )

        await eventually(counted)

    for replica in both:
        await until_counted(replica)
    await until_counted(await gateway.replica())
