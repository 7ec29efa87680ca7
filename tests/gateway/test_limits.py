"""Past a limit the refusal is clear, and nothing reaches a back end."""

import gzip
import json
import os

import pytest

from llmproxy.config.schema import Config
from llmproxy.protocol.body import read_body
from llmproxy.protocol.routes import find_route
from llmproxy.relay.parser_pool import ParserPool
from tests.gateway.jobs import crash, process_id
from tests.gateway.wire import CHAT, Held, arrived, connected, error_of, exchange, read_reply, request
from tests.support.proxy import chat_body


def sized(size):
    return json.dumps(chat_body("x" * (size - len(json.dumps(chat_body("")))))).encode()


def chunked(body):
    return request(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), "Transfer-Encoding: chunked", length=False)


def zipped(body):
    return request(gzip.compress(body, 1), "Content-Encoding: gzip")


def test_the_default_limits_are_above_what_users_bring():
    limits = Config().limits
    assert (limits.max_body, limits.max_buffered) == (64 * 2**20, 2**30)


@pytest.mark.parametrize("framed", [request, chunked, zipped])
@pytest.mark.parametrize("limit", [1000, 12 * 2**20])
async def test_a_body_passes_up_to_the_limit_and_no_further(backend, proxy, framed, limit):
    a = await backend()
    gateway = await proxy(a, limits={"max_body": limit})
    assert (await exchange(gateway, framed(sized(limit)))).status == 200
    reply = await exchange(gateway, framed(sized(limit + 1)))
    assert (reply.status, reply.code) == (413, "body_too_large")
    assert [seen.body == sized(limit) for seen in a.requests] == [True]


BAD = {
    "empty": (request(b""), 400, "invalid_json"),
    "not json": (request(b"{"), 400, "invalid_json"),
    "not utf-8": (request(b'{"model":"\xff"}'), 400, "invalid_json"),
    "not an object": (request(b"[]"), 400, "invalid_body"),
    "model is a list": (request({"model": ["m"]}), 400, "invalid_body"),
    "model is a surrogate": (request(b'{"model":"\\ud800"}'), 404, "model_not_found"),
    "deep": (request(b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}"), 400, "invalid_json"),
    "deep and lenient": (
        request(b'{"b":NaN,"a":' + b"[" * 90_000 + b"]" * 90_000 + b"}"),
        400,
        "invalid_json",
    ),
    "large and not json": (request(b"x" * 3 * 2**20), 400, "invalid_json"),
    "not gzip": (request(b"{}", "Content-Encoding: gzip"), 400, "invalid_encoding"),
    "half gzip": (request(gzip.compress(b"{}")[:-4], "Content-Encoding: gzip"), 400, "invalid_encoding"),
    "unknown coding": (request(b"{}", "Content-Encoding: br"), 415, "unsupported_encoding"),
    "long session": (request(None, "Session-ID: " + "s" * 257), 400, "invalid_session_id"),
    "long header": (request(None, "X: " + "s" * 17_000), 431, "headers_too_large"),
    "many headers": (request(None, *(f"X{n}: 1" for n in range(130))), 431, "headers_too_large"),
    "long url": (request(target=f"{CHAT}?{'q' * 17_000}"), 431, "headers_too_large"),
    "two framings": (request(b"0\r\n\r\n", "Transfer-Encoding: chunked"), 400, "invalid_http"),
    "two lengths": (request(b"{}", "Content-Length: 1"), 400, "invalid_http"),
    "bare line feed": (request(None, "Session-ID: a\nb: c"), 400, "invalid_http"),
    "not http": (b"hello\r\n\r\n", 400, "invalid_http"),
}


@pytest.mark.parametrize("case", BAD)
async def test_bad_input_is_refused_clearly(backend, proxy, caplog, case):
    a, (data, status, code) = await backend(), BAD[case]
    gateway = await proxy(a)
    reply = await exchange(gateway, data)
    assert (reply.status, reply.code, a.requests) == (status, code, [])
    assert await gateway.served_by() == "a"
    assert "ERROR" not in caplog.text


async def test_a_chunk_that_goes_wrong_later_is_refused_at_once(backend, proxy, caplog):
    gateway = await proxy(await backend())
    head = request(b"", "Transfer-Encoding: chunked", "Expect: 100-continue", length=False)
    async with connected(gateway, head) as (reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"1\r\n{\r\nprivate words\r\n")
        assert (await read_reply(reader)).code == "invalid_http"
        assert await reader.read() == b""
    assert "private" not in caplog.text and "ERROR" not in caplog.text


async def test_a_request_must_be_sent_in_time(backend, proxy):
    gateway = await proxy(await backend(), timeouts={"request": "500ms"})
    async with connected(gateway, request()[:20]) as (half_a_head, _):
        assert (await exchange(gateway, request()[:-1])).code == "request_timeout"
        assert await half_a_head.read() == b""


@pytest.mark.one_relay
async def test_buffered_bodies_are_bounded_and_freed_when_a_reply_begins(backend, proxy):
    a = await backend(script=(held := Held()))
    gateway = await proxy(a, limits={"max_buffered": 10_000})
    streams = [await gateway.open_chat("x" * 6000, stream=True) for _ in range(2)]
    assert [reply.status for reply in streams] == [200, 200]
    async with connected(gateway, request(sized(6000))):
        await arrived(3, a)
        reply = await gateway.chat("x" * 6000)
        assert (await error_of(reply), reply.headers["Retry-After"]) == ((503, "buffers_full"), "1")
    held.release()
    await gateway.until_metric("llmproxy_in_flight_requests", 0)
    assert await gateway.served_by("x" * 6000)


async def test_a_body_that_could_never_be_buffered_is_not_told_to_retry(backend, proxy):
    gateway = await proxy(await backend(), limits={"max_buffered": 10_000})
    reply = await gateway.chat("x" * 10_000)
    assert await error_of(reply) == (413, "body_too_large")
    assert "limits.max_buffered" in await reply.text()


async def test_costly_bodies_are_parsed_in_a_worker_and_ordinary_ones_are_not():
    workers = ParserPool()
    try:
        for body, inline in [
            (sized(1000), True),
            (b"Some words of a long document, as prose has them. " * 8000, True),
            (sized(3 * 2**20), False),
            (b"{}," * 100_000, False),
            (b"\r\n--x" * 100_000, False),
        ]:
            assert (await workers.run("", process_id, body) == os.getpid()) == inline
    finally:
        workers.close()


async def test_a_worker_that_dies_is_replaced():
    workers, body = ParserPool(), sized(3 * 2**20)
    try:
        with pytest.raises(Exception, match="could not parse"):
            await workers.run("", crash, body)
        assert (await workers.run("", read_body, body, "", find_route(CHAT))).model == "m"
    finally:
        workers.close()
