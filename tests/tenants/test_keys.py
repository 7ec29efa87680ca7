"""Making keys, and revoking them."""

import re

import pytest
import yaml

from llmproxy.app.plan import load_plan
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource
from tests.support.programs import free_port
from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, key


@pytest.mark.parametrize("name", ["team-a", "true", "007", "a: b #c"])
async def test_the_printed_lines_admit_the_printed_key(llmproxy, proxy, backend, name):
    _, printed = await llmproxy("key", name)
    secret = re.search(r"sk-\w+", printed)[0]
    [entry] = yaml.safe_load(printed)
    assert entry["name"] == name and secret not in str(entry)
    gateway = await proxy(await backend(), auth={"keys": [entry]})
    assert (await gateway.chat(headers={"x-api-key": secret})).status == 200
    assert (await gateway.chat(headers={"x-api-key": entry["key_sha256"]})).status == 401


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ({"name": "a"}, "needs `key` or `key_sha256`"),
        ({"name": "a", "key_sha256": "abc"}, "64 hex digits"),
        (key(key_sha256="a" * 64), "has both"),
        (key(tokens_per_minute=0), "tokens_per_minute"),
        (key(weight=0), "weight"),
    ],
)
def test_a_mistake_in_a_key_is_explained(tmp_path, entry, advice):
    path = write_config(tmp_path / "c.yaml", pools={"default": pool_of()}, auth={"keys": [entry]})
    with pytest.raises(ConfigError, match=advice):
        load_plan(ConfigSource(path))


async def test_removing_the_last_key_admits_nobody_and_says_so(with_admin, backend, llmproxy):
    server = await backend()
    gateway = await with_admin(server, auth=auth())
    config = {"pools": {"default": pool_of(server)}, "admin": {"listen": "127.0.0.1:0"}}
    await gateway.reload(**config)
    assert [(await gateway.chat(headers=headers)).status for headers in (TEAM, None)] == [401, 401]
    assert (await gateway.http.get("/v1/models")).status == 401
    assert "the last key was removed" in (await llmproxy("status", "--admin", gateway.admin_url))[1]
    await eventually(lambda: "the last key was removed" in gateway.log)
    await gateway.reload(**config, auth=auth())
    assert (await gateway.chat(headers=TEAM)).status == 200


async def test_required_keys_admit_nobody_from_the_start(proxy, backend):
    gateway = await proxy(await backend(), auth={"required": True})
    assert (await gateway.chat()).status == 401


async def test_status_shows_a_rejected_reload_until_one_is_applied(serve, backend, llmproxy, tmp_path):
    admin = f"127.0.0.1:{free_port()}"
    config = {"pools": {"default": pool_of(await backend())}, "admin": {"listen": admin}}
    gateway = await serve("--config", path := write_config(tmp_path / "c.yaml", **config, auth=auth()))
    write_config(path, **config, auth={"keys": [key("other", wieght=2)]})
    await gateway.until_metric("llmproxy_config_rejected", 1)
    _, status = await llmproxy("status", "--admin", admin)
    assert "The last reload was rejected" in status and "wieght" in status and "secret" not in status

    write_config(path, **config, auth={"keys": [key("other")]})
    await gateway.until_metric("llmproxy_config_reloads_total", 1, result="applied")
    assert "rejected" not in (await llmproxy("status", "--admin", admin))[1]
    assert (await gateway.chat(headers=TEAM)).status == 401
