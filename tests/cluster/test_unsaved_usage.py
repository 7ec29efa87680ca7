"""What the log says of usage that the store has not taken when the proxy stops."""

import re

import pytest

from tests.support.proxy import pool_of, write_config
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, using


@pytest.mark.parametrize("fault", ["freeze", "kill", None])
async def test_usage_that_could_not_be_saved_is_logged(backend, serve, valkey, tmp_path, fault):
    store = await valkey()
    config = {
        "pools": {"default": pool_of(await backend(script=using(200, 100)))},
        "state": {"url": store.url},
        "auth": auth(),
        "timeouts": {"grace": 0},
    }
    gateway = await serve("--config", write_config(tmp_path / "c.yaml", **config))
    await gateway.chat(headers=TEAM)
    await eventually(lambda: store.names("*:usage:86400:*"))
    if fault:
        getattr(store, fault)()
    for _ in range(2):
        await gateway.chat(headers=TEAM)
    gateway.process.terminate()
    assert await gateway.process.wait() == 0
    lost = (
        "key=team model=m requests=2 prompt_tokens=400 cached_tokens=0 output_tokens=200 estimated_requests=0"
    )
    assert re.findall(r"did not confirm this usage.*day=\S+ (.*)", gateway.log) == ([lost] if fault else [])
