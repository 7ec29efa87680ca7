import asyncio
import subprocess
import sys
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from llmproxy.errors import CommandError
from tests.support.proxy import chat_body
from tests.support.waiting import eventually

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "a=b"}


@pytest.fixture
async def collector(backend, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    return await backend("collector", script=lambda received: received.reply())


def spans(collector):
    exports = [ExportTraceServiceRequest.FromString(received.body) for received in collector.requests]
    return [span for export in exports for span in export.resource_spans[0].scope_spans[0].spans]


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


async def test_a_request_becomes_a_span_in_its_callers_trace(collector, proxy, backend):
    a = await backend()
    running, before = await proxy(a, tracing={"endpoint": collector.url}), time.time_ns()
    await running.chat("a private sentence", stream=True, headers=SAMPLED)
    (span,) = await eventually(lambda: spans(collector))
    assert collector.requests[0].target == "/v1/traces"
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.name == "POST /v1/chat/completions" and not span.status.code
    expected = {"llmproxy.endpoint": "a", "gen_ai.request.model": "m", "http.response.status_code": 200}
    assert expected.items() <= attributes(span).items()
    assert span.start_time_unix_nano < span.events[0].time_unix_nano <= span.end_time_unix_nano
    assert before - 10**9 < span.start_time_unix_nano < time.time_ns()
    assert b"private" not in collector.requests[0].body
    assert a.requests[0].headers["traceparent"] == SAMPLED["traceparent"]


async def test_a_span_has_what_the_http_conventions_require(collector, proxy, backend):
    running = await proxy(await backend(), tracing={"endpoint": collector.url})
    target = "/v1/chat/completions?api-key=hunter2&hunter2"
    await running.http.post(target, json=chat_body(), headers={"User-Agent": "agent/1", **SAMPLED})
    (span,) = await eventually(lambda: spans(collector))
    expected = {
        "http.request.method": "POST",
        "http.route": "/v1/chat/completions",
        "url.scheme": "http",
        "url.path": "/v1/chat/completions",
        "url.query": "api-key=REDACTED&REDACTED",
        "network.protocol.version": "1.1",
        "server.address": "127.0.0.1",
        "server.port": running.port,
        "client.address": "127.0.0.1",
        "user_agent.original": "agent/1",
    }
    assert {name: attributes(span).get(name) for name in expected} == expected
    assert b"hunter2" not in collector.requests[0].body


@pytest.mark.parametrize(
    ("method", "path", "name", "operation", "provider"),
    [
        ("POST", "/v1/chat/completions", "POST /v1/chat/completions", "chat", "openai"),
        ("POST", "/v1/messages", "POST /v1/messages", "chat", "anthropic"),
        ("POST", "/v1/completions", "POST /v1/completions", "text_completion", "openai"),
        ("POST", "/v1/embeddings", "POST /v1/embeddings", "embeddings", "openai"),
        ("POST", "/v1/rerank", "POST /v1/rerank", "rerank", "openai"),
        ("POST", "/v1/audio/speech", "POST /v1/audio/speech", "audio", "openai"),
        ("POST", "/v1/audio/made/up", "POST /v1/audio/{path}", "audio", "openai"),
        ("POST", "/tokenize", "POST /tokenize", None, None),
        ("POST", "/v1/responses/v1/cancel", "POST /v1/responses/{response_id}/cancel", None, None),
        ("GET", "/made-up", "GET", None, None),
    ],
)
async def test_the_route_gives_the_name_and_the_operation(
    collector, proxy, backend, method, path, name, operation, provider
):
    running = await proxy(await backend(), tracing={"endpoint": collector.url})
    await running.http.request(method, path, json=chat_body())
    (span,) = await eventually(lambda: spans(collector))
    found = attributes(span)
    assert (span.name, found.get("http.route", "")) == (name, name.partition(" ")[2])
    assert (found.get("gen_ai.operation.name"), found.get("gen_ai.provider.name")) == (operation, provider)


async def test_an_odd_method_and_odd_headers_still_give_a_span(collector, proxy, backend):
    running = await proxy(await backend(), tracing={"endpoint": collector.url})
    _, writer = await asyncio.open_connection("127.0.0.1", running.port)
    writer.write(b"PURGE /x HTTP/1.1\r\nHost: [a:b\r\nUser-Agent: \xff\r\n\r\n")
    (span,) = await eventually(lambda: spans(collector))
    writer.close()
    found = attributes(span)
    assert (span.name, found["http.request.method"]) == ("HTTP", "_OTHER")
    assert (found["http.request.method_original"], found["user_agent.original"]) == ("PURGE", r"\udcff")
    assert "server.address" not in found


async def test_a_failure_with_a_malformed_traceparent_starts_a_trace(collector, proxy, backend):
    a = await backend(script=lambda received: received.reply(status=500))
    running = await proxy(a, tracing={"endpoint": collector.url})
    await running.chat(headers={"traceparent": "nonsense"})
    (span,) = await eventually(lambda: spans(collector))
    assert not span.parent_span_id and span.status.code == span.status.STATUS_CODE_ERROR


async def test_the_callers_choice_wins_over_the_sample_share(collector, proxy, backend):
    running = await proxy(await backend(), tracing={"endpoint": collector.url, "sample": 0})
    await running.chat()
    await running.chat(headers=SAMPLED)
    assert [span.trace_id.hex() for span in await eventually(lambda: spans(collector))] == [TRACE]


async def test_traceparent_passes_with_tracing_off(proxy, backend):
    a = await backend()
    await (await proxy(a)).chat(headers=SAMPLED)
    assert {name: a.requests[0].headers[name] for name in SAMPLED} == SAMPLED


@pytest.mark.parametrize(
    ("endpoint", "fix"), [("collector:4317", "begin it with http://"), ("http://me:hunter2/x@c", "a port")]
)
async def test_an_endpoint_that_is_no_url_is_a_clear_error(proxy, backend, endpoint, fix):
    with pytest.raises(CommandError, match=f"OTLP/HTTP URL.*{fix}") as caught:
        await proxy(await backend(), tracing={"endpoint": endpoint})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(("written", "target"), [("/?team=a", "/v1/traces?team=a"), ("/own", "/own")])
async def test_only_a_bare_endpoint_gets_the_standard_path(collector, proxy, backend, written, target):
    await (await proxy(await backend(), tracing={"endpoint": collector.url + written})).chat()
    assert (await eventually(lambda: collector.requests))[0].target == target


def test_only_tracing_needs_the_extra():
    code = (
        "import sys; sys.modules['opentelemetry'] = None; import llmproxy.app.proxy, llmproxy.admin.server;"
        "import llmproxy.telemetry.tracing"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs the otel extra" in result.stderr
