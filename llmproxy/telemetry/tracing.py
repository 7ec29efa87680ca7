"""One OpenTelemetry span per request, built from its record once it has ended."""

import asyncio
import time
from collections.abc import Mapping

from llmproxy import __version__
from llmproxy.config.schema import Config, Tracing
from llmproxy.config.urls import parse_http_url
from llmproxy.errors import CommandError
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.routes import find_route
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import RequestRecord

try:
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
    from opentelemetry.trace import Span, SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise CommandError("`tracing` needs the otel extra; in the checkout run: pip install '.[otel]'") from None

# Also how long a collector that is down can delay the exit.
_EXPORT_TIMEOUT = 3


class Tracer:
    def __init__(self, config: Tracing, recorder: Recorder) -> None:
        self._url, self._recorder = _traces_url(config.endpoint), recorder
        named = Resource.create({"service.name": "llmproxy", "service.version": __version__})
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(config.sample),
            named.merge(OTELResourceDetector().detect()),  # OTEL_SERVICE_NAME wins
            shutdown_on_exit=False,
        )
        self._tracer = self._provider.get_tracer("llmproxy", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        """Nothing of it is reloaded."""

    async def start(self) -> None:
        exporter = OTLPSpanExporter(endpoint=self._url, timeout=_EXPORT_TIMEOUT)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._recorder.on_end.append(self._trace)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def _trace(self, record: RequestRecord) -> None:
        started = time.time_ns() - _nanoseconds(time.monotonic() - record.started)
        parent = self._propagator.extract({"traceparent": record.traceparent}, Context())
        span = self._tracer.start_span(record.method, parent, SpanKind.SERVER, start_time=started)
        if span.is_recording():
            _describe(span, record, started)
            span.end(started + _nanoseconds(record.duration or 0))


def _describe(span: Span, record: RequestRecord, started: int) -> None:
    route, usage, endpoint = find_route(record.path), record.usage, record.endpoint
    if route and route.methods == ("POST",) and not route.stored_response:  # other paths hold ids
        span.update_name(f"{record.method} {route.path}")
    attributes: dict[str, str | float | None] = {
        "http.request.method": record.method,
        "http.response.status_code": record.status,
        "url.path": record.path.encode("utf-8", "backslashreplace").decode(),
        "error.type": str(record.error or record.status) if record.failed else None,
        "gen_ai.request.model": record.model or None,
        "gen_ai.usage.input_tokens": usage.prompt if usage else None,
        "gen_ai.usage.output_tokens": usage.output if usage else None,
        "llmproxy.request_id": record.id,
        "llmproxy.key": record.key_name or None,
        "llmproxy.pool": record.pool or None,
        "llmproxy.endpoint": endpoint.name if endpoint else None,
        "llmproxy.session": record.session if endpoint else None,
        "llmproxy.predicted_cached_tokens": record.predicted_cached if endpoint else None,
        "llmproxy.queued_s": record.queued,
        "llmproxy.attempts": len(record.attempts),
    }
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if record.first_token is not None:
        span.add_event("first_token", timestamp=started + _nanoseconds(record.first_token))
    # On a server's span, a 4xx is the client's error.
    if record.failed and not 400 <= record.status < 500:
        span.set_status(StatusCode.ERROR)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _traces_url(endpoint: str) -> str:
    """A collector's base URL gets the standard path."""
    try:
        url = parse_http_url(endpoint.strip())
    except ValueError as error:
        example = "such as http://collector:4318"
        raise CommandError(f"tracing.endpoint must be an OTLP/HTTP URL, {example}; {error}") from None
    if url.raw_path.strip("/"):
        return endpoint
    return str(url.with_path("/v1/traces", keep_query=True))
