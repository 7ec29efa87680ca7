"""Client keys that the admin API makes."""

import json

import pytest

from llmproxy.admin import key_table
from llmproxy.cluster import tables
from tests.storage.admin_calls import ADMIN_KEY, make_key, problems_of, revoke, status_of
from tests.support.proxy import pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth


async def until_status(gateway, headers, status):
    async def reached():
        return await status_of(gateway, headers) == status

    await eventually(reached, what=f"status {status}")


async def test_a_key_has_its_limits_at_once_and_stops_at_once(gateway, backend):
    server = await backend(models=["m", "other"])
    running = await gateway(server, auth=auth())
    made = await make_key(running, requests_per_minute=2, models=["m"])
    assert (await running.chat(headers=made)).headers["x-ratelimit-remaining-requests"] == "1"
    assert await status_of(running, made, model="other") in (403, 404)
    await running.reload(auth=auth(), pools={"default": pool_of(server)}, admin={"key": ADMIN_KEY})
    assert [await status_of(running, made) for _ in range(2)] == [200, 429]

    listed = await (await running.admin.get("/api/keys")).text()
    assert [key["requests_per_minute"] for key in json.loads(listed)["issued"]] == [2]
    assert made["Authorization"][-40:] not in listed + running.log

    second = await make_key(running)
    assert [await revoke(running, name) for name in ("new", "new", "team", "")] == [200, 404, 409, 400]
    assert [await status_of(running, each) for each in (made, second, TEAM)] == [401, 401, 200]
    await eventually(lambda: "from 127.0.0.1: DELETE /api/keys name='new', status 200" in running.log)
    assert "at 127.0.0.1 made a key named new" in running.log


async def test_a_key_expires(gateway, backend):
    running = await gateway(await backend())
    brief, lasting = await make_key(running, expires="200ms"), await make_key(running, expires="2999-01-01")
    await until_status(running, brief, 401)
    assert await status_of(running, lasting) == 200


async def test_no_key_closes_a_gateway_that_would_open_again_with_its_next_pod(gateway, backend, monkeypatch):
    monkeypatch.setenv("LLMPROXY_TEMPORARY_DATA", "1")
    running = await gateway(server := await backend())
    reply = await running.admin.post("/api/keys", json={"name": "new"})
    assert (reply.status, "auth.required: true" in await reply.text()) == (409, True)
    await running.reload(
        auth={"required": True}, pools={"default": pool_of(server)}, admin={"key": ADMIN_KEY}
    )
    assert await status_of(running, await make_key(running)) == 200


async def test_a_bad_entry_makes_no_key(gateway, backend):
    running = await gateway(await backend())
    bad = [{"key": "mine"}, {"key_sha256": "0" * 64}, {"name": ""}, {"name": "a\nb"}, {"name": "\ud800"}]
    bad += [{"max_concurrent": 0}, {"max_concurrent": 10**30}, {"limit": 1}, {"weight": float("nan")}]
    bad += [{"expires": each} for each in ("2001-01-01", "soon", 1900000000, "9999-12-31", ["1d"])]
    for body in ("[]", "", "{}", *(json.dumps({"name": "new", **each}) for each in bad)):
        assert (await running.admin.post("/api/keys", data=body)).status == 400, body
    assert await status_of(running) == 200


async def test_the_routes_need_an_admin_key_even_on_an_open_gateway(with_admin, backend):
    running = await with_admin(await backend())
    assert (await running.admin.post("/api/keys", json={"name": "new"})).status == 403
    assert await revoke(running) == 403


async def test_keys_share_no_cache_with_each_other_or_with_one_that_was_revoked(gateway, backend):
    salts = []

    async def script(received):
        assert "Authorization" not in received.headers
        salts.append(json.loads(received.body).get("cache_salt"))
        await received.reply({})

    running = await gateway(await backend(script=script))
    await running.chat(headers=await make_key(running, "ann"))
    await revoke(running, "ann")
    for name in ("bob", "cat"):
        await running.chat(headers=await make_key(running, name))
    assert len(set(salts)) == 3


async def test_a_gateway_that_has_had_keys_starts_closed_unless_it_is_opened(gateway, backend, folder):
    server = await backend()
    first = await gateway(server)
    await make_key(first)
    await revoke(first)
    assert await status_of(first) == 401
    await first.proxy.close()

    for config, status in (({}, 401), ({"required": False}, 200)):
        running = await gateway(server, auth=config)
        assert await status_of(running) == status
        await running.proxy.close()

    (folder / "llmproxy.db").write_bytes(b"damaged")
    running = await gateway(server, auth={"required": False})
    assert await status_of(running) == 401
    assert "keys in the data folder cannot be read" in await problems_of(running)


async def test_a_full_table_forgets_only_keys_that_have_ended(gateway, backend, monkeypatch):
    for module in (tables, key_table):
        monkeypatch.setattr(module, "MAX_KEYS", 2)
    running = await gateway(await backend())
    ann, bob = await make_key(running, "ann"), await make_key(running, "bob")
    assert (await running.admin.post("/api/keys", json={"name": "cat"})).status == 409
    await revoke(running, "bob")
    cat = await make_key(running, "cat")
    assert [await status_of(running, each) for each in (ann, bob, cat)] == [200, 401, 200]


async def test_every_worker_knows_at_once(process, backend):
    running = await process(await backend(), auth=auth(), flags=["--workers", "2"])
    for _ in range(10):
        made = await make_key(running) | {"Connection": "close"}
        assert [await status_of(running, made) for _ in range(2)] == [200, 200]
        await revoke(running)
        assert [await status_of(running, made) for _ in range(2)] == [401, 401]


@pytest.fixture
async def replica(gateway, backend, valkey, tmp_path):
    """`await replica(name)` starts one on the folder of that name, or with `none`."""
    server = await backend()

    async def start(name):
        state = {"url": start.store.url, "timeout": "2s"}
        return await gateway(server, state=state, data_dir=name if name == "none" else tmp_path / name)

    start.store = await valkey()
    return start


async def test_every_replica_knows_at_once_and_shares_the_budget(replica):
    a, b = await replica("a"), await replica("none")
    await a.until_metric("llmproxy_state_peers", 1)
    made = await make_key(a, requests_per_minute=1)
    assert await status_of(b, made) == 200
    assert await status_of(b) == 401
    await until_status(a, made, 429)
    assert "auth.required: true" in await problems_of(a)
    assert await revoke(b) == 200
    assert await status_of(a, made) == 401


async def test_keys_outlive_the_store(replica):
    first = await replica("a")
    kept, revoked = await make_key(first, "kept"), await make_key(first, "revoked")
    await revoke(first, "revoked")
    await first.proxy.close()
    replica.store.kill()

    alone = await replica("a")
    assert [await status_of(alone, each) for each in (kept, revoked, None)] == [200, 401, 401]
    assert (await alone.admin.post("/api/keys", json={"name": "new"})).status == 503
    await replica.store.start()
    await eventually(lambda: replica.store.client.hlen("llmproxy:v1:tables"))
    fresh = await replica("b")
    assert [await status_of(fresh, each) for each in (kept, revoked, None)] == [200, 401, 401]


async def test_a_replica_that_was_away_brings_back_no_revoked_key(replica):
    away = await replica("a")
    made = await make_key(away)
    await away.proxy.close()
    other = await replica("none")
    await revoke(other)

    back = await replica("a")
    assert [await status_of(each, made) for each in (back, other)] == [401, 401]


async def test_the_commands(gateway, backend, llmproxy):
    running = await gateway(await backend(), auth=auth())
    admin = ("--admin", running.admin_url, "--admin-key", ADMIN_KEY)
    code, output = await llmproxy("key", "add", "new", "--max-concurrent", "3", "--models", "m,n", *admin)
    made = {"Authorization": f"Bearer {output.split()[0]}"}
    assert (code, await status_of(running, made)) == (0, 200)

    _, listing = await llmproxy("key", "list", *admin)
    assert [line.split()[:2] for line in listing.splitlines()[1:]] == [["team", "config"], ["new", "API"]]
    assert listing.endswith("models=m,n max_concurrent=3\n")
    assert await llmproxy("key", "revoke", "new", *admin) == (0, "Revoked 1 key named new.\n")
    assert await status_of(running, made) == 401
    assert (await llmproxy("key", "new", "--max-concurrent", "3"))[0] == 1
