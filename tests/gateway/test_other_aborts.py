"""The routes without a reader of their own report an abort as chat completions do."""

import pytest

from tests.gateway.wire import IN_ORDER, replying
from tests.support.backend import DONE, event

ABORTED = {"choices": [{"finish_reason": "abort"}]}


@pytest.mark.parametrize(
    ("path", "stream", "script"),
    [
        ("/v1/chat/completions/batch", False, replying(200, ABORTED)),
        ("/inference/v1/generate", True, lambda received: received.stream(event("", "abort"), DONE)),
    ],
)
async def test_an_aborted_reply_is_tried_again(proxy, backend, path, stream, script):
    gateway = await proxy(await backend("a", script=script), await backend("b"), pool={"scheduler": IN_ORDER})
    reply = await gateway.http.post(path, json={"model": "m", "stream": stream})
    assert "Hello" in await reply.text()
