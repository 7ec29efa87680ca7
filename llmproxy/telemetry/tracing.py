"""One OpenTelemetry span per request, built from its record once it has ended."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from llmproxy import __version__
from llmproxy.config.schema import Config, Tracing
from llmproxy.config.tls import empty_client_context
from llmproxy.config.urls import parse_http_url
from llmproxy.errors import CommandError
from llmproxy.fleet.pool import Pool
from llmproxy.telemetry.recorder import Recorder
from llmproxy.telemetry.records import RequestRecord
from llmproxy.telemetry.span_attributes import span_attributes, span_name

try:
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
    from requests import Session
    from requests.adapters import HTTPAdapter
except ImportError:
    raise CommandError("`tracing` needs the otel extra; in the checkout run: pip install '.[otel]'") from None

# Also how long a collector that is down can delay the exit.
_EXPORT_TIMEOUT = 3


class Tracer:
    def __init__(self, config: Tracing, recorder: Recorder) -> None:
        self._url = _traces_url(config.endpoint)
        self._recorder = recorder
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
        session = Session()
        session.mount("https://", _OurTls())
        exporter = OTLPSpanExporter(endpoint=self._url, timeout=_EXPORT_TIMEOUT, session=session)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._recorder.on_end.append(self._trace)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)

    def _trace(self, record: RequestRecord) -> None:
        if not (inbound := record.inbound):
            return
        started = time.time_ns() - _nanoseconds(time.monotonic() - record.started)
        parent = self._propagator.extract({"traceparent": inbound.traceparent}, Context())
        span = self._tracer.start_span(span_name(record), parent, SpanKind.SERVER, start_time=started)
        if not span.is_recording():
            return
        span.set_attributes(span_attributes(record, inbound))
        if record.first_token is not None:
            span.add_event("first_token", timestamp=started + _nanoseconds(record.first_token))
        # On a server's span, a 4xx is the client's error.
        if record.failed and not 400 <= record.status < 500:
            span.set_status(StatusCode.ERROR)
        span.end(started + _nanoseconds(record.duration or 0))


class _OurTls(HTTPAdapter):
    """Checks the collector's certificate by the proxy's rules. The exporter still names the authorities."""

    def __init__(self) -> None:
        super().__init__()
        self._context = empty_client_context()

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._context}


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
