import asyncio
import json

import pytest

from llmproxy.admin import registrations
from llmproxy.fleet.problems import problems_of
from tests.support.programs import free_port
from tests.support.proxy import QUICK_POLLS, pool_of
from tests.support.waiting import eventually

ADMIN = {"listen": "127.0.0.1:0"}


def open_pool(*backends, **source):
    pool = pool_of(*backends) if backends else {"discovery": [], "monitor": QUICK_POLLS}
    pool["discovery"].append({"type": "api", **source})
    return pool


async def register(running, url, **fields):
    reply = await running.admin.post("/api/endpoints", json={"url": url, **fields})
    return reply.status, await reply.json()


async def unregister(running, endpoint, **query):
    reply = await running.admin.delete("/api/endpoints", params={"endpoint": endpoint, **query})
    return reply.status, await reply.json()


async def states(running):
    listed = (await (await running.admin.get("/api/endpoints")).json())["endpoints"]
    return {each["name"]: each["state"] for each in listed}


async def until_states(running, **expected):
    async def reached():
        return await states(running) == expected

    await eventually(reached, what=f"the endpoints are {expected}")


def code_of(result):
    status, body = result
    return status, body["error"]["code"]


async def test_a_server_registers_serves_and_is_removed(with_admin, backend):
    a = await backend()
    running = await with_admin(pools={"jobs": open_pool()})
    for _ in range(2):
        status, body = await register(running, a.url + "/v1", pool="jobs", name="job-7", labels={"rack": 7})
        assert (status, body["url"], body["labels"], body["partial"]) == (200, a.url, {"rack": "7"}, None)
        assert list(await states(running)) == ["job-7"]
    await until_states(running, **{"job-7": "ready"})
    assert await running.served_by() == "job-7"
    await register(running, a.url, name="renamed")
    assert await states(running) == {"renamed": "ready"}
    assert (await unregister(running, a.url + "/v1/"))[0] == 200
    assert await states(running) == {}
    assert code_of(await unregister(running, "renamed")) == (404, "endpoint_not_found")


async def test_entries_outlast_reloads_that_change_or_drop_the_source(with_admin, backend):
    a, fixed = await backend("a"), await backend("fixed")
    running = await with_admin(pools={"default": open_pool()})
    await register(running, a.url, name="a")
    await until_states(running, a="ready")
    await running.reload(pools={"default": open_pool(fixed, lapse_after="1h")}, admin=ADMIN)
    assert await states(running) == {"fixed": "ready", "a": "ready"}
    await running.reload(pools={"default": pool_of(fixed)}, admin=ADMIN)
    assert list(await states(running)) == ["fixed"]
    assert code_of(await register(running, a.url)) == (409, "no_api_source")
    await running.reload(pools={"default": open_pool()}, admin=ADMIN)
    assert await states(running) == {"a": "ready"}


async def test_a_dead_server_lapses_while_one_that_is_loading_has_time(with_admin, backend):
    dying, loading = await backend("dying"), await backend("loading", health=503)
    running = await with_admin(pools={"default": open_pool(lapse_after="50ms")})
    await register(running, loading.url, name="loading")
    await register(running, dying.url, name="dying")
    await until_states(running, loading="starting", dying="ready")
    dying.health = 503
    await until_states(running, loading="starting")
    await eventually(lambda: "ends, because it was down" in running.log)
    loading.health = 200
    await until_states(running, loading="ready")


async def test_a_server_that_never_starts_lapses_and_zero_is_no_limit(with_admin):
    pools = {"brief": open_pool(start_within="50ms"), "patient": open_pool(start_within=0)}
    running = await with_admin(pools=pools)
    url = f"http://127.0.0.1:{free_port()}"
    for pool in ("patient", "brief"):
        await register(running, url, pool=pool, name=pool)
    await until_states(running, patient="starting")


async def test_a_name_passes_to_a_new_port_only_once_its_server_is_dead(with_admin, backend):
    old, new = await backend("old"), await backend("new")
    running = await with_admin(pools={"default": open_pool()})
    await register(running, old.url, name="job")
    await until_states(running, job="ready")
    assert code_of(await register(running, new.url, name="job")) == (409, "name_in_use")
    old.health = 503
    await until_states(running, job="ejected")
    assert (await register(running, new.url, name="job"))[0] == 200
    await until_states(running, job="ready")
    assert running.endpoint("job").url == new.url


async def test_a_job_that_died_while_loading_gives_way_to_its_requeue(with_admin, backend):
    running = await with_admin(pools={"default": open_pool()})
    await register(running, f"http://127.0.0.1:{free_port()}", name="job")
    await eventually(lambda: problems_of(running.endpoint("job")))
    assert (await register(running, (await backend()).url, name="job"))[0] == 200
    await until_states(running, job="ready")


async def test_a_drain_ends_when_its_endpoint_is_removed(with_admin, backend):
    a = await backend()
    running = await with_admin(pools={"default": open_pool()})
    await register(running, a.url, name="a")
    await running.admin.post("/api/drain?endpoint=a")
    await register(running, a.url, name="a")
    assert await states(running) == {"a": "draining"}
    await unregister(running, "a")
    await register(running, a.url, name="a")
    await until_states(running, a="ready")


async def test_other_sources_and_pools_are_left_alone(with_admin, backend):
    fixed, a = await backend("fixed"), await backend("a")
    pools = {"one": open_pool(fixed), "two": open_pool(), "closed": pool_of(await backend("c"))}
    running = await with_admin(pools=pools)
    assert code_of(await register(running, a.url)) == (400, "pool_required")
    assert code_of(await register(running, a.url, pool="closed")) == (409, "no_api_source")
    assert code_of(await register(running, a.url, pool="won")) == (404, "pool_not_found")
    assert code_of(await register(running, fixed.url, pool="one")) == (409, "endpoint_exists")
    assert code_of(await register(running, a.url, pool="one", name="fixed")) == (409, "name_in_use")
    assert code_of(await unregister(running, "fixed")) == (409, "not_registered")
    for pool in ("one", "two"):
        await register(running, a.url, pool=pool, name="a")
    assert code_of(await unregister(running, "a")) == (409, "ambiguous_endpoint")
    assert (await unregister(running, "a", pool="two"))[1]["pool"] == "two"


async def test_bad_bodies_name_their_fault_and_register_nothing(with_admin):
    running = await with_admin(pools={"default": open_pool()})
    url = '"url": "http://127.0.0.1:1"'
    for body, status, advice in (
        ("", 400, "must be a JSON object"),
        ("url=http://127.0.0.1:1", 400, "must be a JSON object"),
        ("[" * 4000, 400, "must be a JSON object"),
        (f'{{{url}, "labels": {{"a": "\\ud800"}}}}', 400, "must be a JSON object"),
        ("{}", 400, "url: this key is required"),
        ('{"url": "127.0.0.1:"}', 400, "write a port"),
        ('{"url": "http://me:hush@127.0.0.1:1"}', 400, "has credentials"),
        ('{"url": "file:///x"}', 400, "http://"),
        (f'{{{url}, "lables": {{}}}}', 400, "did you mean 'labels'"),
        (f'{{{url}, "name": "a\\r\\nX: y"}}', 400, "printable ASCII"),
        (f'{{{url}, "labels": {{"a": "{"x" * 5000}"}}}}', 413, "larger than 4096 bytes"),
    ):
        reply = await running.admin.post("/api/endpoints", data=body)
        message = (await reply.json())["error"]["message"]
        assert reply.status == status and advice in message and "hush" not in message, body[:60]
    assert await states(running) == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_as_windows_saves_it_registers(with_admin, backend, encoding):
    running = await with_admin(pools={"default": open_pool()})
    body = json.dumps({"url": (await backend()).url, "name": "a"}) + "\r\n"
    await running.admin.post("/api/endpoints", data=body.encode(encoding))
    await until_states(running, a="ready")


async def test_a_pool_takes_only_so_many_even_at_once(with_admin, backend, monkeypatch):
    monkeypatch.setattr(registrations, "MAX_PER_POOL", 2)
    a = await backend()
    running = await with_admin(pools={"default": open_pool()})
    results = await asyncio.gather(*(register(running, f"{a.url}/{number}") for number in range(5)))
    assert sorted(status for status, _ in results) == [200, 200, 409, 409, 409]
    accepted = next(body["url"] for status, body in results if status == 200)
    assert (await register(running, accepted))[0] == 200


async def test_only_the_operator_may_register(with_admin, backend):
    a = await backend()
    running = await with_admin(pools={"default": open_pool()}, admin={"key": "k"})
    key = {"Authorization": "Bearer k"}
    body = {"url": a.url}
    assert (await running.admin.post("/api/endpoints", json=body)).status == 401
    assert (await running.admin.delete("/api/endpoints?endpoint=a")).status == 401
    from_a_page = {**key, "Origin": "http://elsewhere.example"}
    assert (await running.admin.post("/api/endpoints", json=body, headers=from_a_page)).status == 403
    assert (await running.http.post("/api/endpoints", json=body, headers=key)).status == 404
    assert running.proxy.pools[0].endpoints == []
