"""The collector runs rarely, so however a request ends, it must be freed without it."""

import asyncio
import gc

import pytest

from llmproxy.dispatch.call import Call
from llmproxy.relay.attempt import Attempt
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.reply import ClientReply
from llmproxy.relay.request import RelayedRequest
from tests.gateway.wire import arrived, connected, hanging, hanging_after_an_event, request, resetting
from tests.support.backend import answer, event
from tests.support.proxy import chat_body
from tests.support.waiting import eventually


async def cut_after_an_event(received):
    await received.start_stream()
    await received.send(event())
    await asyncio.sleep(0.01)
    received.reset()


@pytest.fixture
def left_behind():
    def found():
        kinds = (Call, RelayedRequest, Downstream, Attempt, ClientReply)
        return [each for each in gc.get_objects() if type(each) in kinds]

    gc.collect()
    gc.disable()
    earlier = found()
    yield lambda: sum(each not in earlier for each in found())
    gc.enable()


@pytest.mark.parametrize(
    ("script", "model", "last_read"),
    [
        (answer, "m", b"0\r\n\r\n"),
        (answer, "unknown", b"model_not_found"),
        (resetting, "m", b"upstream_reset"),
        (cut_after_an_event, "m", b"upstream_reset"),
        (hanging_after_an_event, "m", b"data:"),
        (hanging, "m", None),
    ],
    ids=["whole", "refused", "retried", "cut", "left-midway", "left-early"],
)
async def test_a_request_leaves_no_cycle(backend, proxy, left_behind, script, model, last_read):
    server = await backend(script=script)
    gateway = await proxy(server)
    async with connected(gateway, request(chat_body(model=model, stream=True))) as (reader, _):
        await (reader.readuntil(last_read) if last_read else arrived(1, server))
        assert last_read or left_behind()
    await eventually(lambda: not left_behind())
