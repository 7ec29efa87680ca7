"""When a connection to a back end is used again, and when it must not be."""

import asyncio

import pytest

from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.upstream import connector as connector_module
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.fetch import fetch
from tests.gateway.wire import replying
from tests.support.waiting import eventually

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n"


@pytest.fixture
async def connector():
    made = Connector()
    yield made
    made.close()


def spec_of(server):
    return EndpointSpec("127.0.0.1", server.port, server.name)


@pytest.mark.parametrize(
    ("script", "reused"),
    [
        (replying(200), True),
        (replying(400), True),
        (lambda received: received.stream(b"{}"), True),
        (replying(200, headers={"connection": "close"}), False),
        (lambda received: received.write(OK + b"{}" + OK + b"no"), False),
        (lambda received: received.write(OK + b"{}more"), False),
    ],
    ids=["whole", "error", "chunked", "told to close", "two replies", "too long"],
)
async def test_only_a_connection_that_ended_cleanly_is_used_again(backend, connector, script, reused):
    a = await backend(script=script)
    assert [(await fetch(connector, spec_of(a), "/x", 10)).body for _ in range(2)] == [b"{}", b"{}"]
    assert a.requests[1].earlier_on_connection == reused


async def test_bytes_that_nobody_asked_for_are_not_the_next_reply(backend, connector):
    a = await backend(script=replying(200))
    await fetch(connector, spec_of(a), "/x", 10)
    await a.requests[0].write(OK + b"no")
    await eventually(a.requests[0].closed.is_set)
    assert (await fetch(connector, spec_of(a), "/x", 10)).body == b"{}"


async def test_an_idle_connection_is_closed_before_an_engine_would(backend, connector, monkeypatch):
    assert connector_module.MAX_IDLE < 5
    monkeypatch.setattr(connector_module, "MAX_IDLE", 0)
    a = await backend()
    for _ in range(2):
        await fetch(connector, spec_of(a), "/x", 10)
    assert a.requests[1].earlier_on_connection == 0
    await eventually(a.requests[1].closed.is_set)


@pytest.mark.parametrize("ending", ["close", "reset"])
async def test_a_close_at_any_moment_before_reuse_is_unseen(backend, connector, ending):
    a = await backend()
    for turns in [0, 1, 2, 3, 4] * 2:
        assert (await fetch(connector, spec_of(a), "/x", 10)).status == 200
        getattr(a.requests[-1], ending)()
        for _ in range(turns):
            await asyncio.sleep(0)
