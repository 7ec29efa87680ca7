"""The `/metrics` page. Every name and label here is public."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Literal

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.telemetry.counts import Counts, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SAMPLES_AT_ONCE = 200

Row = tuple[Sequence[object], float]


def family(
    kind: Literal["counter", "gauge"], name: str, text: str, labels: str, rows: Iterable[Row]
) -> Metric:
    build = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
    metric = build(f"llmproxy_{name}", text, labels=labels.split())
    for values, value in rows:
        metric.add_metric([str(label) for label in values], value)
    return metric


def _histograms(name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], Histogram]]) -> Metric:
    metric = HistogramMetricFamily(f"llmproxy_{name}_seconds", text, labels=labels.split())
    for values, histogram in rows:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        metric.add_metric(values, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum)
    return metric


# fmt: off
def pool_metrics(pools: Sequence[Pool], queued: Mapping[Pool, int]) -> Iterator[Metric]:
    yield family("gauge", "ready_endpoints", "Endpoints that get work.", "pool",
        (([p.name], sum(e.state is State.READY for e in p.endpoints)) for p in pools))
    yield family("gauge", "queued_requests", "Requests in the wait queue.", "pool",
        (([p.name], queued.get(p, 0)) for p in pools))
    yield family("gauge", "demand_requests", "Requests queued or in flight.", "pool",
        (([p.name], queued.get(p, 0) + p.in_flight) for p in pools))

    # One that is leaving has series until its streams end, unless its name has been taken over.
    rows = list({(p.name, e.name): e for p in pools for e in (*p.leaving, *p.endpoints)}.items())
    yield family("gauge", "in_flight_requests", "Our requests on the endpoint.", "pool endpoint",
        ((at, e.in_flight) for at, e in rows))
    yield family("gauge", "endpoint_state", "1 for the endpoint's current state.", "pool endpoint state",
        (((*at, e.state), 1) for at, e in rows))
    yield family("gauge", "endpoint_waiting_requests", "The engine's queue, if scraped.", "pool endpoint",
        ((at, e.metrics.waiting) for at, e in rows if e.metrics))
    yield family("gauge", "endpoint_kv_use_ratio", "The engine's KV cache use, if scraped.", "pool endpoint",
        ((at, e.metrics.kv_use) for at, e in rows if e.metrics and e.metrics.kv_use is not None))
    yield family("counter", "ejections", "Times that the endpoint was ejected.", "pool endpoint",
        ((at, e.ejections) for at, e in rows))
    yield family("counter", "scrape_errors", "Failed reads of the engine's metrics.", "pool endpoint",
        ((at, e.scrape_errors) for at, e in rows))


def request_metrics(pools: Sequence[Pool], counts: Counts) -> Iterator[Metric]:
    models = list(counts.models.items())
    endpoints = {(p.name, e.name): e for p in pools for e in (*p.leaving, *p.endpoints)}
    requests = partial(family, "counter", "requests", "Ended requests. 499 means that the client left first.",
        "pool model endpoint status")
    yield requests(((*at, "", status), n) for at, m in models for status, n in m.unrouted.items())
    for (pool, name), e in endpoints.items():  # in parts, as this is by far the largest metric
        yield requests(((pool, model, name, status), n) for (model, status), n in e.requests.items())
    yield family("counter", "errors", "Requests that the proxy refused or shed, and replies that were cut.",
        "pool model code", (((*at, code), n) for at, m in models for code, n in m.errors.items()))
    yield family("counter", "retries", "Failed attempts that were followed by another.",
        "pool model reason", (((*at, why), n) for at, m in models for why, n in m.retries.items()))
    yield family("counter", "session_requests", "Routed requests whose session was new, hit or moved.",
        "pool model result", (((*at, result), n) for at, m in models for result, n in m.sessions.items()))
    yield family("counter", "prompt_tokens", "Prompt tokens, where the reply reports them.",
        "pool model key", (((*at, key), n) for at, m in models for key, n in m.prompt_tokens.items()))
    yield family("counter", "output_tokens", "Generated tokens, where the reply reports them.",
        "pool model key", (((*at, key), n) for at, m in models for key, n in m.output_tokens.items()))
    yield family("counter", "predicted_cached_tokens", "Our prediction for replies that report theirs.",
        "pool model", ((at, m.predicted_cached) for at, m in models))
    yield family("counter", "reported_cached_tokens", "Cached tokens that replies reported.",
        "pool model", ((at, m.reported_cached) for at, m in models))
    yield _histograms("time_to_first_token", "From a streamed request's arrival to its first token.",
        "pool model", ((at, m.first_token) for at, m in models))
    yield _histograms("request_duration", "From a routed request's arrival to its end.",
        "pool model", ((at, m.duration) for at, m in models))
    yield _histograms("queue_time", "Time spent waiting for an endpoint.",
        "pool model", ((at, m.queued) for at, m in models))
    yield _histograms("scheduling_time", "Time spent filtering, scoring and picking.",
        "pool model", ((at, m.scheduling) for at, m in models))


def process_metrics(counts: Counts, sessions: int, dropped_log_lines: int) -> Iterator[Metric]:
    yield family("gauge", "sessions", "Sessions held in memory.", "", [((), sessions)])
    yield family("counter", "discovery_errors", "Look-ups that kept the last good set.", "pool",
        (([pool], n) for pool, n in counts.discovery_errors.items()))
    yield family("counter", "plugin_errors", "Exceptions raised by plugins.", "plugin",
        (([plugin], n) for plugin, n in counts.plugin_errors.items()))
    yield family("counter", "config_reloads", "Reloads that were applied or rejected.", "result",
        (([result], counts.reloads[result]) for result in ("applied", "rejected")))
    yield family("counter", "dropped_log_lines", "Lines lost because the log's reader fell behind.", "",
        [((), dropped_log_lines)])
    yield _histograms("event_loop_lag", "How late a timer fires.", "", [((), counts.loop_lag)])
    yield from ProcessCollector(namespace="llmproxy", registry=None).collect()
# fmt: on


class _Slice(Collector):
    def __init__(self, metric: Metric, start: int) -> None:
        self._part = copy(metric)
        self._part.samples = metric.samples[start : start + _SAMPLES_AT_ONCE]

    def collect(self) -> Iterable[Metric]:
        return [self._part]


class MetricsPage:
    def __init__(self) -> None:
        # Other work runs between two metrics, so a source is never inside a live collection when it yields.
        self.sources: list[Callable[[], Iterable[Metric]]] = []

    async def render(self) -> bytes:
        """In slices, with requests served between them. A thread would hold the GIL for longer."""
        pieces, begun = [], ""
        for metric in (metric for source in self.sources for metric in source()):
            for start in range(0, len(metric.samples) or 1, _SAMPLES_AT_ONCE):
                text = generate_latest(_Slice(metric, start))
                # HELP and TYPE come only once, also for a metric that a source yields in parts.
                pieces.append(text.split(b"\n", 2)[2] if metric.name == begun else text)
                begun = metric.name
                await asyncio.sleep(0)
        return b"".join(pieces)
