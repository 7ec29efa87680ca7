import subprocess
import sys
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from llmproxy.errors import CommandError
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
