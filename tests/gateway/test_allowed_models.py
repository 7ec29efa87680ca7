"""What a key's `models` list allows when models have aliases."""

import pytest

from tests.gateway.wire import replying
from tests.support.proxy import pool_of

KEY = {"Authorization": "Bearer k"}
NAMES = ("coder", "everyday", "quick", "small", "tiny", "other")


@pytest.fixture
async def allowing(backend, proxy):
    async def start(allowed, fallback=None):
        main, spare = (
            await backend("main", models=("coder", "other")),
            await backend("spare", models=("small", "tiny")),
        )
        fallbacks = [fallback] if fallback else []
        models = {
            "coder": {"pool": "main", "aliases": ["everyday", "quick"], "fallbacks": fallbacks},
            "small": {"pool": "spare", "aliases": ["tiny"]},
        }
        pools = {"main": pool_of(main), "spare": pool_of(spare)}
        auth = {"keys": [{"name": "team", "key": "k", "models": allowed}]}
        return await proxy(pools=pools, models=models, auth=auth), main

    return start


@pytest.mark.parametrize(
    ("allowed", "usable"), [(["coder"], {"coder", "everyday", "quick"}), (["everyday"], {"everyday"})]
)
async def test_a_model_brings_its_aliases_and_an_alias_only_itself(allowing, allowed, usable):
    gateway, _ = await allowing(allowed)
    for name in NAMES:
        assert (await gateway.chat(model=name, headers=KEY)).status == (200 if name in usable else 403)
        entry = await gateway.http.get(f"/v1/models/{name}", headers=KEY)
        assert entry.status == (200 if name in usable else 404)
    listed = await (await gateway.http.get("/v1/models", headers=KEY)).json()
    assert {entry["id"] for entry in listed["data"]} == usable


@pytest.mark.parametrize(
    ("allowed", "fallback", "status"),
    [
        ("small", {"name": "tiny"}, 200),
        ("tiny", {"name": "small"}, 200),
        ("other", {"name": "tiny"}, 503),
        ("small", {"name": "tiny", "pool": "spare"}, 503),  # This is the server's own `tiny`.
    ],
)
async def test_a_fallback_is_allowed_under_any_of_its_names(allowing, allowed, fallback, status):
    gateway, main = await allowing(["coder", allowed], fallback)
    main.script = replying(503)
    assert (await gateway.chat(model="everyday", headers=KEY)).status == status
