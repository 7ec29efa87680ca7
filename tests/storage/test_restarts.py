"""What a gateway still knows after it was stopped or killed."""

import stat

import pytest

from llmproxy.config.loading import ConfigSource, Overrides
from llmproxy.folder import data_folder as upkeep
from llmproxy.storage.location import data_folder
from tests.cluster.fleet import create_response, respond
from tests.storage.admin_calls import fleet_of, kill, make_key, revoke, sql, status_of
from tests.support.proxy import pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, described, key, metered, sent_by, using


async def test_all_survives_sigkill(process, backend, folder):
    async def script(received):
        await (respond if "responses" in received.target else using(200, 100))(received)

    a, b, joined = [await backend(name, script=script) for name in ("a", "b", "joined")]
    pool = pool_of(a, b, scheduler="round-robin")
    pool["discovery"].append({"type": "api"})
    config = {"pools": {"default": pool}, "auth": {"keys": [key(tokens_per_day=1000), key("other")]}}
    first = await process(**config)
    await first.admin.post("/api/drain?endpoint=a")
    response, holder = await create_response(first, sent_by("other"))
    await first.chat(headers=TEAM, max_tokens=100)
    await eventually(lambda: sql(folder, "SELECT 1 FROM usage WHERE key = 'team' AND length = 86400"))
    await eventually(lambda: sql(folder, "SELECT 1 FROM budgets, owners"))
    # What the API has confirmed needs no time.
    await first.admin.post("/api/endpoints", json={"url": joined.url, "name": "joined"})
    kept, revoked = await make_key(first, "kept"), await make_key(first, "revoked")
    await revoke(first, "revoked")
    await kill(first)

    second = await process(**config)
    assert (await metered(second))["output_tokens"] >= 100
    assert (await described(second))["budgets"]["tokens_per_day"]["remaining"] in (700, 701)
    drained = {each["name"]: each["drained"] for each in (await fleet_of(second))["endpoints"]}
    assert drained == {"a": True, "b": False, "joined": False}
    for _ in range(2):
        assert (await create_response(second, sent_by("other"), previous_response_id=response))[1] == holder
    assert (await second.http.get(f"/v1/responses/{response}", headers=kept)).status == 404
    assert [await status_of(second, each) for each in (kept, revoked)] == [200, 401]

    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for file in folder.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert kept["Authorization"][-40:].encode() not in file.read_bytes()


async def test_a_name_whose_key_is_revoked_and_made_again_keeps_its_debt(gateway, backend, folder):
    running = await gateway(await backend(script=using(200, 100)))
    assert await status_of(running, await make_key(running, tokens_per_day=200), max_tokens=100) == 200
    await eventually(lambda: sql(folder, "SELECT 1 FROM budgets"))
    await revoke(running)
    assert await status_of(running, await make_key(running, tokens_per_day=200), max_tokens=100) == 429


async def test_a_deleted_record_is_soon_in_no_file(gateway, backend, folder, monkeypatch):
    def is_in_a_file():
        return any(b"a private prompt" in file.read_bytes() for file in folder.iterdir())

    monkeypatch.setattr(upkeep, "_SWEEP_INTERVAL", 0.05)
    storage = (await gateway(await backend())).proxy.dispatcher.services.storage
    await storage.put("s", "ann", {"a": b"a private prompt"}, 3600)
    await eventually(is_in_a_file)
    await storage.delete("s", "ann", ["a"])
    await eventually(lambda: not is_in_a_file())


async def test_each_run_adds_its_usage_once(gateway, backend):
    server = await backend(script=using(200, 100))
    for run in (1, 2, 3):
        running = await gateway(server, auth=auth())
        await running.chat(headers=TEAM)
        assert (await metered(running, run))["prompt_tokens"] == 200 * run
        await running.proxy.close()


async def test_two_processes_on_one_folder_learn_of_each_other(gateway, backend):
    a, b = await backend("a", script=using(200, 100)), await backend("b", script=using(200, 100))
    old, new = [await gateway(a, b, auth=auth(tokens_per_day=1000)) for _ in range(2)]
    await old.chat(headers=TEAM, max_tokens=100)
    await old.admin.post("/api/drain?endpoint=a")
    made = await make_key(new)

    async def agree():
        return (
            (await fleet_of(new))["endpoints"][0]["drained"]
            and (await described(new))["budgets"]["tokens_per_day"]["remaining"] <= 701
            and await status_of(old, made) == 200
        )

    await eventually(agree)
    assert (await metered(new, 2))["requests"] == 2
    await new.admin.post("/api/restore?endpoint=a")
    await revoke(old)

    async def agree_again():
        return not (await fleet_of(old))["endpoints"][0]["drained"] and await status_of(new, made) == 401

    await eventually(agree_again)


async def test_usage_that_the_store_could_not_take_waits_in_the_folder(gateway, backend, valkey, folder):
    store, server = await valkey(), await backend(script=using(200, 100))
    config = {"auth": auth(), "state": {"url": store.url}}
    first = await gateway(server, **config)
    await first.chat(headers=TEAM)
    await eventually(lambda: store.names("*:usage:86400:*"))
    await store.client.save()
    store.kill()
    await first.chat(headers=TEAM)
    await first.proxy.close()
    assert "did not confirm" not in first.log

    await store.start()
    await gateway(server, **config)
    await eventually(lambda: not sql(folder, "SELECT 1 FROM usage"))
    elsewhere = await gateway(server, data_dir="none", **config)
    assert (await metered(elsewhere))["requests"] == 2


async def test_what_is_too_old_is_deleted(gateway, backend, folder):
    server = await backend(script=respond)
    first = await gateway(server, auth=auth(requests_per_minute=10))
    await create_response(first, TEAM)
    await first.proxy.dispatcher.services.storage.put("s", "team", {"a": b"1"}, 3600)
    await first.proxy.close()
    ages = {"usage": "start", "budgets": "saved", "owners": "written", "records": "expires"}
    for table, column in ages.items():
        assert sql(folder, f"UPDATE {table} SET {column} = {column} - 100 * 86400 RETURNING 1")

    await gateway(server)
    await eventually(
        lambda: not any(sql(folder, f"SELECT 1 FROM {each}") for each in (*ages, "record_values"))
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "state/llmproxy/8080"),
        ({"port": "22001"}, "state/llmproxy/22001"),
        ({"port": "0"}, None),
        ({"data_dir": "none"}, None),
        ({"data_dir": "here", "port": "0"}, "here"),
    ],
)
def test_where_the_folder_is(flags, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    config = ConfigSource(None, Overrides(backend=["http://127.0.0.1:1"], **flags)).load()
    assert data_folder(config) == (expected and tmp_path / expected)


def test_a_user_without_a_home_gets_the_systems_folder(monkeypatch):
    for name in ("XDG_STATE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    config = ConfigSource(None, Overrides(backend=["http://127.0.0.1:1"])).load()
    assert str(data_folder(config)) == "/var/lib/llmproxy/8080"
