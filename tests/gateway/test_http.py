"""The proxy as an HTTP intermediary: framing, connections, disconnects and back-pressure."""

import asyncio
import contextvars
import gzip
import json
import os
import select
import socket
from email.utils import parsedate_to_datetime

import anthropic
import pytest

from llmproxy.plugins import Refused
from llmproxy.relay import listener
from tests.gateway.wire import (
    Held,
    arrived,
    connected,
    exchange,
    hanging,
    hanging_after_an_event,
    read_head,
    read_reply,
    replying,
    request,
    reset,
)
from tests.support.backend import DONE, event
from tests.support.proxy import chat_body
from tests.support.recordings import recorded
from tests.support.waiting import eventually

STREAM = chat_body(stream=True)
WHOLE = event("Hello") + event("!", "stop") + DONE
BODY = json.dumps(chat_body()).encode()


async def test_an_http_1_0_client_gets_a_stream_without_chunks(backend, proxy):
    reply = await exchange(await proxy(await backend()), request(STREAM, version="1.0"))
    assert (reply.body, reply.headers["Connection"]) == (WHOLE, "close")
    assert "Transfer-Encoding" not in reply.headers


async def test_an_http_1_0_client_may_keep_its_connection(backend, proxy):
    gateway = await proxy(await backend())
    async with connected(gateway) as (reader, writer):
        for _ in range(2):
            writer.write(request(None, "Connection: keep-alive", version="1.0"))
            assert (await read_reply(reader)).headers["Connection"] == "keep-alive"


async def test_an_http_1_0_client_is_reset_when_its_stream_is_cut(backend, proxy):
    a = await backend(script=hanging_after_an_event)
    async with connected(await proxy(a), request(STREAM, version="1.0")) as (reader, _):
        await reader.readuntil(event())
        a.requests[0].close()
        with pytest.raises(ConnectionResetError):
            await reader.read()


@pytest.mark.parametrize(
    ("kind", "body", "whole"),
    [
        ("application/json", b'{"a":1}', True),
        ("text/event-stream", WHOLE, True),
        ("text/event-stream", event(), False),
    ],
    ids=["json", "whole stream", "half a stream"],
)
async def test_a_close_delimited_reply_is_framed_anew(backend, proxy, kind, body, whole):
    async def script(received):
        await received.write(b"HTTP/1.0 200 OK\r\ncontent-type: %b\r\n\r\n%b" % (kind.encode(), body))
        received.close()

    gateway = await proxy(await backend(script=script))
    if whole:
        async with connected(gateway, request() * 2) as (reader, _):
            assert [(await read_reply(reader)).body for _ in range(2)] == [body, body]
    else:
        with pytest.raises(asyncio.IncompleteReadError):
            await exchange(gateway, request())


async def test_pipelined_requests_are_answered_in_order(backend, proxy):
    async def echo(received):
        await (received.stream if received.json["n"] % 2 else received.reply)(received.body)

    gateway = await proxy(await backend(script=echo))
    bodies = [chat_body(n=n, model="m" if n % 7 else "missing") for n in range(60)]
    async with connected(gateway, b"".join(map(request, bodies))) as (reader, _):
        for body in bodies:
            reply = await read_reply(reader)
            assert json.loads(reply.body) == body if body["model"] == "m" else reply.status == 404


async def test_a_connection_serves_any_mix_of_single_large_and_pipelined_requests(backend, proxy):
    gateway = await proxy(await backend(script=lambda received: received.reply(received.body)))
    small = [chat_body(n=n) for n in range(100)]
    large = chat_body(padding="x" * 1_500_000)
    rounds = [*([body] for body in small), [large], small[:1], [large, *small], small[:1]]
    async with connected(gateway) as (reader, writer):
        for bodies in rounds:
            writer.write(b"".join(map(request, bodies)))
            assert [json.loads((await read_reply(reader)).body) for _ in bodies] == bodies


async def test_requests_sent_during_a_reply_are_answered_after_it(backend, proxy):
    held = Held()
    a = await backend(script=held)
    async with connected(await proxy(a), request()) as (reader, writer):
        await arrived(1, a)
        writer.write(request() * 80)
        await asyncio.sleep(0.05)
        held.release()
        assert {(await read_reply(reader)).status for _ in range(81)} == {200}
        writer.write(b"not HTTP\r\n\r\n")
        assert (await read_reply(reader)).code == "invalid_http"


@pytest.mark.parametrize("pipelined", [request(), request(b"", target="/health", method="GET")])
async def test_a_burst_is_answered_after_a_body_that_came_apart_from_its_head(backend, proxy, pipelined):
    async with connected(await proxy(await backend()), request()[:-5]) as (reader, writer):
        await asyncio.sleep(0.05)
        writer.write(request()[-5:])
        assert (await read_reply(reader)).status == 200
        writer.write(pipelined * 70)
        assert {(await read_reply(reader)).status for _ in range(70)} == {200}


TENANT = contextvars.ContextVar("tenant", default="")


class OneTenant:
    async def candidates(self, request):
        if TENANT.get():
            raise Refused(409, "leaked", "This request sees another's variable.")
        TENANT.set("set")
        return request.pool.endpoints


async def test_a_plugins_context_variable_ends_with_its_request(backend, proxy):
    gateway = await proxy(await backend(), pool={"pre_schedule": {"type": f"{__name__}:OneTenant"}})
    async with connected(gateway) as (reader, writer):
        for count in (1, 1, 1, 3, 1):
            writer.write(request() * count)
            assert [(await read_reply(reader)).status for _ in range(count)] == [200] * count


async def test_a_fault_in_making_a_page_is_answered_and_logged(backend, proxy, caplog):
    gateway = await proxy(await backend())
    gateway.proxy.recorder.page.sources.append(lambda: {}["missing"])
    async with connected(gateway, request(b"", target="/metrics", method="GET")) as (reader, _):
        assert (await read_reply(reader)).status == 500
    assert "KeyError: 'missing'" in caplog.text
    caplog.clear()


async def test_only_an_idle_connection_is_closed_for_its_age(backend, proxy, monkeypatch):
    async def slow(received):
        await asyncio.sleep(0.6 * received.json["slow"])
        await received.reply(b"{}")

    monkeypatch.setattr(listener, "KEEP_ALIVE", 0.4)
    async with connected(await proxy(await backend(script=slow))) as (reader, writer):
        for is_slow in (False, True, False):
            writer.write(request(chat_body(slow=is_slow)))
            assert (await read_reply(reader)).status == 200
        assert await reader.read() == b""


async def test_a_client_that_is_refused_may_finish_sending_before_it_reads(backend, proxy):
    gateway = await proxy(await backend(), limits={"max_body": 1000})
    async with connected(gateway, request(b"x" * 20_000_000)) as (reader, writer):
        await writer.drain()
        assert (await read_reply(reader)).code == "body_too_large"
        assert await reader.read() == b""


async def test_a_body_is_invited_only_if_it_would_be_taken(backend, proxy):
    a = await backend()
    gateway = await proxy(a, limits={"max_body": 1000})

    def head(length):
        return request(b"", "Expect: 100-continue", f"Content-Length: {length}", length=False)

    async with connected(gateway, head(len(BODY))) as (reader, writer):
        assert (await read_head(reader))[0] == 100
        writer.write(BODY)
        assert (await read_reply(reader)).status == 200
    assert "Expect" not in a.requests[0].headers
    assert (await exchange(gateway, head(1001))).status == 413


async def test_interim_replies_and_trailers_are_dropped(backend, proxy):
    data = b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
    data += b"2;note\r\n{}\r\n0\r\nlate: 1\r\n\r\n"
    reply = await exchange(await proxy(await backend(script=lambda r: r.write(data))), request())
    assert (reply.status, reply.body) == (200, b"{}")
    assert "link" not in reply.headers and "late" not in reply.headers


async def test_hop_by_hop_headers_stop_here_and_the_rest_pass(backend, proxy):
    sent = {"connection": "x-hop", "x-hop": 1, "keep-alive": "timeout=5", "x-kept": "é", "set-cookie": "a=1"}
    a = await backend(script=replying(200, headers=sent))
    gateway = await proxy(a)
    hops = ["Connection: X-Hop", "X-Hop: 1", "TE: trailers", "Keep-Alive: 1", "Proxy-Authorization: Basic x"]
    reply = await exchange(gateway, request(None, *hops, "X-Kept: é", "X-Kept: 2", "X-Request-Id: mine"))
    seen = a.requests[0].headers
    assert not [line for line in hops if line.partition(":")[0] in seen]
    assert (seen.getall("X-Kept"), seen.getall("X-Request-Id")) == (["é", "2"], ["mine"])
    assert (seen.getall("Host"), seen["Via"]) == ([f"127.0.0.1:{a.port}"], "1.1 llmproxy")
    assert not {"x-hop", "keep-alive"} & {name.lower() for name in reply.headers}
    assert (reply.headers["x-kept"], reply.headers["X-Request-Id"]) == ("é", "mine")
    await exchange(gateway, request())
    assert "Cookie" not in a.requests[1].headers


async def test_an_offer_to_upgrade_is_passed_over(backend, proxy):
    """Java's HttpClient offers h2c with every first request."""
    a = await backend()
    async with connected(await proxy(a)) as (reader, writer):
        for protocol in ("h2c", "h2c", "websocket"):
            writer.write(request(BODY, "Connection: Upgrade", f"Upgrade: {protocol}"))
            assert (await read_reply(reader)).status == 200
        assert await reader.read() == b""  # what follows a websocket offer is not HTTP
    assert [(seen.body, "Upgrade" in seen.headers) for seen in a.requests] == [(BODY, False)] * 3


async def test_a_target_in_absolute_form_is_routed_by_its_path(backend, proxy):
    a = await backend()
    gateway = await proxy(a)
    assert (await exchange(gateway, request(target=f"{gateway.url}/v1/completions?a=b"))).status == 200
    assert a.requests[0].target == "/v1/completions?a=b"


async def test_head_and_wrong_methods(backend, proxy):
    gateway = await proxy(await backend())
    data = request(b"", method="HEAD", target="/v1/models") + request(b"", method="GET")
    async with connected(gateway, data) as (reader, _):
        assert (await read_head(reader))[0] == 200
        reply = await read_reply(reader)
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")


async def test_ipv6_on_both_sides(backend, proxy):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6 loopback")
    a = await backend(host="::1")
    assert (await exchange(await proxy(a, listen="[::1]:0"), request(), host="::1")).status == 200
    assert a.requests[0].headers["Host"] == f"[::1]:{a.port}"


@pytest.mark.parametrize("leave", [reset, asyncio.StreamWriter.close], ids=["reset", "close"])
@pytest.mark.parametrize(
    ("script", "stream"), [(hanging, False), (hanging, True), (hanging_after_an_event, True)]
)
async def test_a_disconnect_closes_the_back_end_with_no_retry_or_penalty(
    backend, proxy, script, stream, leave
):
    a = await backend(script=script)
    gateway = await proxy(a, pool={"ejection": {"failures": 1}})
    async with connected(gateway, request(chat_body(stream=stream))) as (reader, writer):
        await (arrived(1, a) if script is hanging else reader.readuntil(event()))
        leave(writer)
        await eventually(a.requests[0].closed.is_set)
    await gateway.until_metric("llmproxy_in_flight_requests", 0)
    assert (len(a.requests), await gateway.metric("llmproxy_ejections_total")) == (1, 0)


async def test_a_disconnect_that_crosses_an_event_is_not_blamed_on_the_endpoint(backend, proxy):
    a = await backend(script=hanging_after_an_event)
    gateway = await proxy(a, pool={"ejection": {"failures": 1}})
    for _ in range(5):
        with socket.create_connection(("127.0.0.1", gateway.port)) as client:
            client.sendall(request(STREAM))
            await eventually(lambda: select.select([client], [], [], 0)[0])
        # Closing with unread data sent a reset. The proxy finds it and these events in one turn of its loop.
        os.write(a.requests[-1].writer.get_extra_info("socket").fileno(), b"1\r\n\n\r\n" * 3)
        await eventually(a.requests[-1].closed.is_set)
    await gateway.until_metric("llmproxy_errors_total", 5)
    assert await gateway.metric("llmproxy_errors_total", code="client_left") == 5
    assert await gateway.metric("llmproxy_ejections_total") == 0


class Flood:
    """Writes until its writes stall, or far past what the sockets between could hold."""

    def __init__(self):
        self.sent, self.stalled, self.piece = 0, asyncio.Event(), event("x" * 2**16)

    async def __call__(self, received):
        await received.start_stream()
        while not self.stalled.is_set() and self.sent < 2000:
            self.sent += 1
            try:
                await asyncio.wait_for(received.send(self.piece), 0.7)
            except TimeoutError:
                self.stalled.set()
        await received.end_stream()


@pytest.mark.one_relay
async def test_a_slow_reader_stalls_the_back_end_and_loses_nothing(backend, proxy):
    flood = Flood()
    gateway = await proxy(await backend(script=flood), timeouts={"idle": "500ms"})
    async with connected(gateway, request(STREAM)) as (reader, _):
        await eventually(flood.stalled.is_set)
        clients = gateway.relay.listener.connections
        assert max(client.transport.get_write_buffer_size() for client in clients) < 2**20
        assert (await read_reply(reader)).body == flood.piece * flood.sent


@pytest.mark.parametrize("leaves", [True, False])
async def test_a_reader_that_stalled_for_good_frees_the_back_end(backend, proxy, leaves):
    a = await backend(script=(flood := Flood()))
    gateway = await proxy(a, timeouts={} if leaves else {"reply": "300ms", "idle": "300ms"})
    async with connected(gateway, request(STREAM)) as (_, writer):
        await arrived(1, a)
        if leaves:
            await eventually(flood.stalled.is_set)
            writer.close()
        await gateway.until_metric("llmproxy_errors_total", 1, code="client_left")
        await eventually(a.requests[0].closed.is_set)


async def test_connections_have_no_cap_and_polls_go_on_meanwhile(backend, proxy):
    a = await backend(script=(held := Held()))
    gateway = await proxy(a)
    replies = await asyncio.gather(*(gateway.open_chat(stream=True) for _ in range(300)))
    a.polls.clear()
    await eventually(lambda: {poll.target for poll in a.polls} == {"/health", "/metrics", "/v1/models"})
    assert await gateway.metric("llmproxy_in_flight_requests") == 300
    held.release()
    assert all([(await reply.read()).endswith(DONE) for reply in replies])


async def test_each_proxy_adds_itself_after_those_before_it(backend, proxy):
    a = await backend()
    lines = "Via: 1.1 edge", "X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 192.0.2.2"
    await exchange(await proxy(a), request(None, *lines, version="1.0"))
    assert a.requests[0].headers.getall("Via") == ["1.1 edge", "1.0 llmproxy"]
    assert a.requests[0].headers.getall("X-Forwarded-For") == ["192.0.2.1, 192.0.2.2, 127.0.0.1"]


@pytest.mark.parametrize("sent", [{}, {"date": "Sun, 06 Nov 1994 08:49:37 GMT"}])
async def test_every_reply_has_one_date(backend, proxy, sent):
    reply = await exchange(await proxy(await backend(script=replying(200, headers=sent))), request())
    [date] = reply.headers.getall("Date")
    assert (parsedate_to_datetime(date).year == 1994) == bool(sent)


async def test_a_digest_passes_only_with_the_bytes_that_it_describes(backend, proxy):
    sent = {"content-digest": "sha-256=:YQ==:", "content-encoding": "gzip"}
    a = await backend(script=replying(200, gzip.compress(b"{}"), sent))
    gateway = await proxy(a, models={"alias": {"targets": [{"name": "m"}]}})
    digest = "Content-Digest: sha-256=:Yg==:"
    replies = [
        await exchange(gateway, request(BODY, digest, "Accept-Encoding: gzip")),
        await exchange(gateway, request(gzip.compress(BODY), digest, "Content-Encoding: gzip")),
        await exchange(gateway, request(chat_body(model="alias"), digest)),
    ]
    for messages in (a.requests, replies):
        assert ["Content-Digest" in message.headers for message in messages] == [True, False, False]


async def test_anthropics_sdk_finds_the_request_id(backend, proxy):
    gateway = await proxy(await backend(script=recorded("vllm/messages")))
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused") as client:
        message = await client.messages.create(
            **chat_body(), max_tokens=9, extra_headers={"X-Request-Id": "r1"}
        )
    assert message._request_id == "r1"


@pytest.mark.parametrize("target", ["/v1/responses", "/v1/realtime"])
async def test_a_websocket_handshake_gets_426(backend, proxy, target):
    offer = request(
        b"", "Connection: Upgrade", "Upgrade: websocket", method="GET", target=target, length=False
    )
    reply = await exchange(await proxy(await backend()), offer)
    assert (reply.status, reply.code, reply.headers["Upgrade"]) == (
        426,
        "websocket_not_supported",
        "HTTP/1.1",
    )


@pytest.mark.one_relay
async def test_a_kept_connection_is_served_once_more_during_a_drain(backend, proxy):
    a = await backend(script=(held := Held()))
    gateway = await proxy(a)
    stream = await gateway.open_chat(stream=True)
    a.script = replying(200)
    async with connected(gateway, request()) as (reader, writer):
        await read_reply(reader)
        draining = asyncio.create_task(gateway.proxy.drain(grace=False))
        await eventually(lambda: not gateway.relay.listener.accepting)
        assert (await exchange(gateway, request())).code == "shutting_down"
        writer.write(request())
        reply = await read_reply(reader)
        assert (reply.status, reply.headers["Connection"]) == (200, "close")
    held.release()
    await stream.read()
    await draining
