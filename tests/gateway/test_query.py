"""A GET has no body, so its model is in its query string."""

import pytest

from tests.gateway.wire import replying
from tests.support.proxy import pool_of

VOICES = "/v1/audio/voices"
KEYS = {"keys": [{"name": "all", "key": "all"}, {"name": "voice", "key": "voice", "models": ["reader"]}]}


@pytest.mark.parametrize(
    ("key", "query", "status", "forwarded"),
    [
        ("all", "?model=reader", 200, "?model=reader"),
        ("all", "?a=%20+&model=m&mod%65l=narrator&b", 200, "?a=%20+&model=reader&model=reader&b"),
        ("all", "?model=nobody", 404, None),
        ("all", "", 400, None),
        ("voice", "?model=m", 403, None),
        ("voice", "", 200, ""),
    ],
)
async def test_a_get_goes_to_the_pool_of_its_model(backend, proxy, key, query, status, forwarded):
    text, speech = await backend("a"), await backend("b", models=["reader"], script=replying(200))
    pools = {"text": pool_of(text), "speech": pool_of(speech)}
    gateway = await proxy(pools=pools, models={"reader": {"aliases": ["narrator"]}}, auth=KEYS)
    reply = await gateway.http.get(VOICES + query, headers={"x-api-key": key})
    assert reply.status == status
    assert ("?model=NAME" in await reply.text()) == (status == 400)
    assert [each.target for each in speech.requests] == ([] if forwarded is None else [VOICES + forwarded])
    assert not text.requests
