"""The `/metrics` page. Every name and label here is public."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import accumulate
from typing import Literal

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import is_misconfigured
from llmproxy.telemetry.counts import Counts, Histogram, ModelCounts

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SAMPLES_PER_SLICE = 200

Kind = Literal["counter", "gauge"]
Row = tuple[Sequence[object], float]  # the labels' values, and the sample's
_Models = Mapping[tuple[str, str], ModelCounts]  # by pool and model


def family(kind: Kind, name: str, text: str, labels: str, rows: Iterable[Row]) -> Metric:
    """Builds the metric `llmproxy_<name>`. `labels` holds the labels' names, with spaces between them."""
    build = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
    metric = build(f"llmproxy_{name}", text, labels=labels.split())
    for values, value in rows:
        metric.add_metric([str(label) for label in values], value)
    return metric


def scalar(kind: Kind, name: str, text: str, value: float) -> Metric:
    """Builds a metric that has no labels."""
    return family(kind, name, text, "", [((), value)])


def _histograms(name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], Histogram]]) -> Metric:
    metric = HistogramMetricFamily(f"llmproxy_{name}_seconds", text, labels=labels.split())
    for values, histogram in rows:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        metric.add_metric(values, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum)
    return metric


def pool_metrics(pools: Sequence[Pool], queued: Mapping[Pool, int]) -> Iterator[Metric]:
    yield family(
        "gauge",
        "ready_endpoints",
        "Endpoints that get work.",
        "pool",
        (([pool.name], sum(endpoint.state is State.READY for endpoint in pool.endpoints)) for pool in pools),
    )
    yield family(
        "gauge",
        "queued_requests",
        "Requests in the wait queue.",
        "pool",
        (([pool.name], queued.get(pool, 0)) for pool in pools),
    )
    yield family(
        "gauge",
        "demand_requests",
        "Requests queued or in flight, other than background work.",
        "pool",
        (([pool.name], queued.get(pool, 0) + pool.in_flight - pool.background) for pool in pools),
    )
    yield family(
        "gauge",
        "held_requests",
        "Queued requests that wait for room in a cache, for their key's turn, or for spare capacity.",
        "pool reason",
        (([pool.name, reason], count) for pool in pools for reason, count in pool.held.items()),
    )
    yield from _endpoint_metrics(pools)


def _endpoint_metrics(pools: Sequence[Pool]) -> Iterator[Metric]:
    endpoints = _endpoints_by_labels(pools).items()
    scraped = [(labels, endpoint.metrics) for labels, endpoint in endpoints if endpoint.metrics]
    yield family(
        "gauge",
        "in_flight_requests",
        "Our requests on the endpoint.",
        "pool endpoint",
        ((labels, endpoint.in_flight) for labels, endpoint in endpoints),
    )
    yield family(
        "gauge",
        "endpoint_state",
        "1 for the endpoint's current state.",
        "pool endpoint state",
        (((*labels, endpoint.state), 1) for labels, endpoint in endpoints),
    )
    yield family(
        "gauge",
        "endpoint_misconfigured",
        "1 while the endpoint's key or path is taken to be wrong. Its state stays ready.",
        "pool endpoint",
        ((labels, int(is_misconfigured(endpoint))) for labels, endpoint in endpoints),
    )
    yield family(
        "gauge",
        "endpoint_waiting_requests",
        "The engine's queue, if scraped.",
        "pool endpoint",
        ((labels, gauges.waiting) for labels, gauges in scraped),
    )
    yield family(
        "gauge",
        "endpoint_kv_use_ratio",
        "The engine's KV cache use, if scraped.",
        "pool endpoint",
        ((labels, gauges.kv_use) for labels, gauges in scraped if gauges.kv_use is not None),
    )
    yield family(
        "counter",
        "ejections",
        "Times that the endpoint was ejected.",
        "pool endpoint",
        ((labels, endpoint.ejections) for labels, endpoint in endpoints),
    )
    yield family(
        "counter",
        "scrape_errors",
        "Failed reads of the engine's metrics.",
        "pool endpoint",
        ((labels, endpoint.scrape_errors) for labels, endpoint in endpoints),
    )


def _endpoints_by_labels(pools: Sequence[Pool]) -> dict[tuple[str, str], Endpoint]:
    """An endpoint that has left keeps its series until its streams end, unless another has taken its name."""
    return {
        (pool.name, endpoint.name): endpoint
        for pool in pools
        for endpoint in (*pool.leaving, *pool.endpoints)
    }


def request_metrics(pools: Sequence[Pool], counts: Counts) -> Iterator[Metric]:
    models = dict(counts.models)  # Requests add to the original while the page is rendered.
    yield from _ended_requests(pools, models)
    yield family(
        "counter",
        "errors",
        "Requests that the proxy refused or shed, and replies that were cut.",
        "pool model code",
        _rows(models, lambda model: model.errors),
    )
    yield family(
        "counter",
        "retries",
        "Failed attempts that were followed by another.",
        "pool model reason",
        _rows(models, lambda model: model.retries),
    )
    yield family(
        "counter",
        "session_requests",
        "Routed requests whose session was new, hit or moved.",
        "pool model result",
        _rows(models, lambda model: model.sessions),
    )
    yield family(
        "counter",
        "splits",
        "Requests in pools that split prefill from decode. The result is `split`, or why it was not.",
        "pool result",
        counts.splits.items(),
    )
    yield from _recovery_metrics(models)
    yield from _token_metrics(models)
    yield from _latency_metrics(models)


def _recovery_metrics(models: _Models) -> Iterator[Metric]:
    yield family(
        "counter",
        "resumes",
        "Streams that were cut. The result is `resumed`, or what stood in the way.",
        "pool model result",
        _rows(models, lambda model: model.resumes),
    )
    fallbacks = Counter[tuple[str, str]]()
    for (_, name), model in models.items():
        fallbacks.update({(name, target): count for target, count in model.fallbacks.items()})
    yield family(
        "counter", "fallbacks", "Requests passed on to another target.", "model target", fallbacks.items()
    )


def _ended_requests(pools: Sequence[Pool], models: _Models) -> Iterator[Metric]:
    """This is by far the largest metric, so it comes in parts: one for each endpoint."""

    def part(rows: Iterable[Row]) -> Metric:
        text = "Ended requests. 499 means that the client left first."
        return family("counter", "requests", text, "pool model endpoint status", rows)

    yield part(
        ((*labels, "", status), count)
        for labels, model in models.items()
        for status, count in model.unrouted.items()
    )
    for (pool, name), endpoint in _endpoints_by_labels(pools).items():
        yield part(
            ((pool, model, name, status), count) for (model, status), count in endpoint.requests.items()
        )


def _token_metrics(models: _Models) -> Iterator[Metric]:
    yield family(
        "counter",
        "prompt_tokens",
        "Prompt tokens, reported or estimated. Cached ones are included.",
        "pool model key",
        _rows(models, lambda model: model.prompt_tokens),
    )
    yield family(
        "counter",
        "output_tokens",
        "Generated tokens, reported or estimated.",
        "pool model key",
        _rows(models, lambda model: model.output_tokens),
    )
    yield family(
        "counter",
        "cached_tokens",
        "Prompt tokens that were cached, which budgets are not charged for.",
        "pool model key",
        _rows(models, lambda model: model.cached_tokens),
    )
    yield family(
        "counter",
        "estimated_requests",
        "Requests whose tokens were estimated.",
        "pool model key",
        _rows(models, lambda model: model.estimated_requests),
    )
    yield family(
        "counter",
        "predicted_cached_tokens",
        "Our prediction for replies that report theirs.",
        "pool model",
        ((labels, model.predicted_cached) for labels, model in models.items()),
    )
    yield family(
        "counter",
        "reported_cached_tokens",
        "Cached tokens that replies reported.",
        "pool model",
        ((labels, model.reported_cached) for labels, model in models.items()),
    )


def _latency_metrics(models: _Models) -> Iterator[Metric]:
    yield _histograms(
        "time_to_first_token",
        "From a streamed request's arrival to its first token.",
        "pool model",
        ((labels, model.first_token) for labels, model in models.items()),
    )
    yield _histograms(
        "request_duration",
        "From a routed request's arrival to its end.",
        "pool model",
        ((labels, model.duration) for labels, model in models.items()),
    )
    yield _histograms(
        "queue_time",
        "Time spent waiting for an endpoint.",
        "pool model",
        ((labels, model.queued) for labels, model in models.items()),
    )
    yield _histograms(
        "scheduling_time",
        "Time spent filtering, scoring and picking.",
        "pool model",
        ((labels, model.scheduling) for labels, model in models.items()),
    )


def _rows(models: _Models, counter_of: Callable[[ModelCounts], Mapping[str, int]]) -> Iterator[Row]:
    """Flattens one counter of every model into rows, labelled by pool, model and the counter's key."""
    for labels, model in models.items():
        for key, count in counter_of(model).items():
            yield (*labels, key), count


def process_metrics(counts: Counts, sessions: int, dropped_log_lines: int) -> Iterator[Metric]:
    yield scalar("gauge", "sessions", "Sessions held in memory.", sessions)
    yield family(
        "counter",
        "discovery_errors",
        "Look-ups that kept the last good set.",
        "pool",
        (([pool], count) for pool, count in counts.discovery_errors.items()),
    )
    yield family(
        "counter",
        "plugin_errors",
        "Exceptions raised by plugins.",
        "plugin",
        (([plugin], count) for plugin, count in counts.plugin_errors.items()),
    )
    yield family(
        "counter",
        "config_reloads",
        "Reloads that were applied or rejected.",
        "result",
        (([result], counts.reloads[result]) for result in ("applied", "rejected")),
    )
    yield scalar(
        "gauge", "config_rejected", "1 while the latest reload was rejected.", int(bool(counts.reload_error))
    )
    yield scalar(
        "counter", "dropped_log_lines", "Lines lost because the log's reader fell behind.", dropped_log_lines
    )
    yield _histograms("event_loop_lag", "How late a timer fires.", "", [((), counts.loop_lag)])


def resource_metrics(workers: Sequence[int]) -> Iterator[Metric]:
    """Gives the CPU, memory and descriptors of this process together with those of the workers' pids."""
    totals: dict[str, Metric] = {}
    for pid in ("self", *workers):
        for metric in ProcessCollector("llmproxy", partial(str, pid), registry=None).collect():
            total = totals.setdefault(metric.name, metric)
            if total is not metric and not metric.name.endswith("start_time_seconds"):
                (sample,), (more,) = total.samples, metric.samples
                total.samples = [sample._replace(value=sample.value + more.value)]
    yield from totals.values()


class _Slice(Collector):
    """Some of a metric's samples, in the form that the client library renders."""

    def __init__(self, metric: Metric, start: int) -> None:
        self._part = copy(metric)
        self._part.samples = metric.samples[start : start + _SAMPLES_PER_SLICE]

    def collect(self) -> Iterable[Metric]:
        return [self._part]


class MetricsPage:
    def __init__(self) -> None:
        # Other work runs between two metrics, so a source must not yield while it iterates over live state.
        self.sources: list[Callable[[], Iterable[Metric]]] = []

    async def render(self) -> bytes:
        """Renders in slices, and serves requests between them. A thread would hold the GIL for longer."""
        pieces = []
        previous_name = ""
        for source in self.sources:
            for metric in source():
                # A metric with no samples still has one slice, for its HELP and TYPE lines.
                for start in range(0, max(len(metric.samples), 1), _SAMPLES_PER_SLICE):
                    text = generate_latest(_Slice(metric, start))
                    if metric.name == previous_name:
                        _help, _type, text = text.split(b"\n", 2)  # Those two lines may appear only once.
                    pieces.append(text)
                    previous_name = metric.name
                    await asyncio.sleep(0)
        return b"".join(pieces)
