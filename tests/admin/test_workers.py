"""Real processes: the workers of one gateway, alone and beside another machine's, are operated as one."""

import re

import aiohttp
import psutil
import pytest

from tests.admin.test_registrations import open_pool, register, states, unregister, until_states
from tests.admin.test_replicas import get, respond, until_answering
from tests.gateway.wire import hanging
from tests.support.proxy import pool_of
from tests.support.waiting import eventually
from tests.support.workers import suspended, with_workers  # noqa: F401


@pytest.fixture
async def machine(with_workers):  # noqa: F811
    """Runs two workers. The result's `admin` is a client of the admin API."""
    sessions = []

    async def start(pool, **config):
        started = await with_workers(pools={"default": pool}, admin={"listen": "127.0.0.1:0"}, **config)
        found = await eventually(lambda: re.search(r"admin API at (\S+)", started.gateway.log))
        started.admin = aiohttp.ClientSession(found[1])
        sessions.append(started.admin)
        await until_answering(1, started)
        return started

    yield start
    for session in sessions:
        await session.close()


async def test_the_requests_that_wait_are_listed_from_every_worker(machine, backend, send):
    server = await backend(script=hanging)
    gateway = await machine(pool_of(server, max_in_flight=1))
    clients = await gateway.client_of_each()
    send(gateway.gateway)
    await eventually(lambda: server.requests)
    for number, client in enumerate(clients):
        send(client, headers={"X-Request-Id": str(number)})

    async def both_wait():
        listed = (await get(gateway, "/api/decisions?waiting=1"))["decisions"]
        return {each["id"] for each in listed} == {"0", "1"}

    await eventually(both_wait)


async def test_workers_share_requests_drains_and_entries_and_new_workers_have_them(machine, backend):
    a, b = await backend("a"), await backend("b")
    gateway = await machine(open_pool(a))
    await register(gateway, b.url, name="b")
    await gateway.admin.post("/api/drain?endpoint=a")
    await until_states(gateway, a="draining", b="ready")
    for client in await gateway.client_of_each():
        assert {await client.served_by() for _ in range(3)} == {"b"}
        await client.chat(model="lama")
    assert len((await get(gateway, "/api/decisions"))["decisions"]) == 8
    assert len((await get(gateway, "/api/decisions?failed=1"))["decisions"]) == 2
    assert (await get(gateway, "/api/endpoints"))["endpoints"][1]["requests"] == 6

    async def has_counted_all():
        usage = (await get(gateway, "/api/usage"))["usage"]
        points = (await get(gateway, "/dashboard/state"))["history"]
        return sum(row["requests"] for row in usage) == 6 and sum(each["requests"] for each in points) == 8

    await eventually(has_counted_all)
    for worker in gateway.workers:
        await gateway.replace(worker)
    await eventually(has_counted_all)
    for client in await gateway.client_of_each():
        assert {await client.served_by() for _ in range(3)} == {"b"}
    await unregister(gateway, "b")
    assert await states(gateway) == {"a": "draining"}


async def test_one_worker_that_shuts_down_is_not_the_gateway_draining(machine, backend):
    gateway = await machine(open_pool(await backend(script=respond)))
    streams = [await client.open_chat("hold", stream=True) for client in await gateway.client_of_each()]
    gateway.workers[0].terminate()
    await eventually(lambda: "is draining; starting another" in gateway.gateway.log)
    await gateway.gateway.until_metric("llmproxy_workers", 2)
    assert not (await get(gateway, "/dashboard/state"))["draining"]
    assert (await gateway.gateway.http.get("/health")).status == 200
    for stream in streams:
        stream.close()


async def test_a_frozen_machine_makes_answers_partial_and_gets_the_drain_later(
    machine, backend, valkey, with_admin, llmproxy
):
    a = await backend("a", script=respond)
    state = {"url": (await valkey()).url}
    gateway = await machine(open_pool(a), state=state)
    other = await with_admin(pools={"default": open_pool(a)}, state=state)
    await until_answering(2, gateway, other)
    streams = [await client.open_chat("hold", stream=True) for client in await gateway.client_of_each()]
    assert (await get(other, "/api/endpoints"))["endpoints"][0]["in_flight"] == 2
    for stream in streams:
        stream.close()

    with suspended(gateway.workers[1]):
        assert not (await get(other, "/api/decisions"))["partial"]
    with suspended(psutil.Process(gateway.gateway.process.pid)):
        answer = await get(other, "/api/decisions")
        assert answer["coverage"]["silent"] == 1 and "1 of the gateway's 2" in answer["partial"]
        assert (await llmproxy("drain", "a", "--admin", other.admin_url))[0] == 0
        await until_answering(1, other)
    await until_answering(2, other)

    async def has_arrived():
        (endpoint,) = (await get(other, "/api/endpoints"))["endpoints"]
        return endpoint["drained"] and not endpoint["drain_pending"]

    await eventually(has_arrived, timeout=30)
