"""A client that sends too much, never finishes or never reads holds a bounded amount of memory."""

import gzip
import json
import socket
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import pytest

from llmproxy.protocol import json_size
from llmproxy.relay import listener, server
from tests.gateway.jobs import read_when_told
from tests.gateway.wire import connected, exchange, read_reply, request
from tests.support.proxy import chat_body
from tests.support.waiting import eventually

START_OF_HEAD = b"GET /health HTTP/1.1\r\nHost: proxy\r\n"


def fields(count):
    return [f"X-{number}: {'x' * 16_000}" for number in range(count)]


def lines(count):
    return "".join(f"{field}\r\n" for field in fields(count)).encode()


async def until_closed(reader):
    with suppress(ConnectionError):
        while await reader.read(2**20):
            pass


async def test_a_head_is_limited_in_its_total_size(backend, proxy):
    gateway = await proxy(await backend())
    assert (await exchange(gateway, request(None, *fields(8)))).status == 200
    assert (await exchange(gateway, START_OF_HEAD + lines(9))).code == "headers_too_large"


async def test_the_admin_listener_limits_heads_too(backend, proxy):
    gateway = await proxy(await backend(), admin={"listen": "127.0.0.1:0"})
    [url] = [service.url for service in gateway.proxy.services if hasattr(service, "url")]
    admin = SimpleNamespace(port=int(url.rpartition(":")[2]))
    assert (await exchange(admin, START_OF_HEAD + lines(9))).code == "headers_too_large"


async def test_a_begun_head_has_little_time_but_an_idle_connection_stays(backend, proxy, monkeypatch):
    monkeypatch.setattr(listener, "HEAD_TIMEOUT", 0.05)
    gateway = await proxy(await backend())
    async with connected(gateway, request()) as (reader, writer):
        await read_reply(reader)
        async with connected(gateway, START_OF_HEAD) as (unfinished, _):
            await until_closed(unfinished)
        writer.write(request())
        assert (await read_reply(reader)).status == 200


async def test_unfinished_heads_are_bounded_together_and_the_oldest_goes(backend, proxy, monkeypatch):
    monkeypatch.setattr(listener, "HEAD_TIMEOUT", 60)
    monkeypatch.setattr(listener, "MAX_UNFINISHED_HEADS", 100_000)
    gateway = await proxy(await backend())
    async with connected(gateway, START_OF_HEAD + lines(4)) as (oldest, _):
        await gateway.served_by()
        async with connected(gateway, START_OF_HEAD + lines(4)) as (newest, writer):
            await until_closed(oldest)
            writer.write(b"\r\n")
            assert (await read_reply(newest)).status == 200


@pytest.mark.parametrize(
    "endless",
    [b"0\r\n" + b"X: y\r\n" * 50_000, b"0\r\n" + lines(20), b"1;" + b"x" * 300_000],
    ids=["many trailers", "long trailers", "size line"],
)
async def test_what_stands_between_chunks_is_bounded(backend, proxy, endless):
    a = await backend()
    gateway = await proxy(a)
    head = request(b"", "Transfer-Encoding: chunked", "Expect: 100-continue", length=False)
    async with connected(gateway, head) as (reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(endless)
        await until_closed(reader)
    await gateway.until_metric("llmproxy_errors_total", 1, code="invalid_http")
    assert a.requests == []


async def test_unfinished_trailers_count_with_the_heads(backend, proxy, monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNFINISHED_HEADS", 100_000)
    gateway = await proxy(await backend())
    head = request(b"", "Transfer-Encoding: chunked", "Expect: 100-continue", length=False)
    async with connected(gateway, head) as (oldest, writer):
        await oldest.readuntil(b"\r\n\r\n")
        writer.write(b"0\r\n" + lines(4))
        await gateway.served_by()
        async with connected(gateway, START_OF_HEAD + lines(4)):
            await until_closed(oldest)
    await gateway.until_metric("llmproxy_requests_total", 1, status="499")


@pytest.mark.one_relay
async def test_unread_pages_are_bounded_together(backend, proxy, monkeypatch):
    monkeypatch.setattr(listener, "MAX_UNREAD_PAGES", 1)
    gateway = await proxy(await backend())
    server = gateway.relay.listener
    async with AsyncExitStack() as stack:
        for _ in range(3):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: proxy\r\n\r\n" * 1000)
        await eventually(lambda: len(server.connections) == 3)
        for connection in server.connections:
            # The kernel would otherwise take megabytes before the proxy had to hold anything.
            connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        await eventually(lambda: len(server.connections) == 1)
        assert server.connections[0].transport.get_write_buffer_size() < 2**20


async def test_a_body_that_inflates_to_millions_of_values_is_refused(backend, proxy):
    gateway = await proxy(await backend())
    body = gzip.compress(b'{"model":"m","messages":[%b{}]}' % (b"{}," * 1_100_000), 1)
    reply = await exchange(gateway, request(body, "Content-Encoding: gzip"))
    assert (reply.status, reply.code) == (413, "body_too_large")


@pytest.mark.parametrize(
    ("value", "too_many"),
    [
        ([0] * 90, False),
        ([0] * 110, True),
        ("{}," * 200, False),
        ('\\"{,' * 200, False),
        (["\\", *[0] * 110], True),
    ],
)
def test_only_values_count_and_not_the_text_of_strings(monkeypatch, value, too_many):
    monkeypatch.setattr(json_size, "MAX_VALUES", 100)
    assert json_size.has_too_many_values(json.dumps(value).encode()) == too_many


@pytest.mark.one_relay
async def test_an_abandoned_body_is_not_parsed_or_else_counts_until_it_is(
    backend, proxy, monkeypatch, tmp_path
):
    monkeypatch.setattr(server, "read_body", read_when_told)
    gateway = await proxy(await backend())
    intake = gateway.relay.resources.intake
    (marks := tmp_path / "marks").mkdir()
    bodies = [json.dumps(chat_body("x" * 3 * 2**20, user=str(marks / name))).encode() for name in "abcd"]
    size = len(bodies[0])
    try:
        async with AsyncExitStack() as clients:
            for number, body in enumerate(bodies[:3], 1):
                await clients.enter_async_context(connected(gateway, request(body)))
                await eventually(lambda number=number: intake.held == number * size)
            await eventually(lambda: len(list(marks.iterdir())) == 2, timeout=20)
        await eventually(lambda: intake.held < 3 * size)
        await gateway.http.get("/livez")
        assert intake.held == 2 * size
    finally:
        (marks / "go").touch()
    await eventually(lambda: intake.held == 0)
    assert (await exchange(gateway, request(bodies[3]))).status == 200
    assert sorted(mark.name for mark in marks.iterdir()) == ["a", "b", "d", "go"]
