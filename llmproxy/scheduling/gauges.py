"""Scraped gauges for a set of candidates. Unknown is never idle: a gap is filled from the others."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint


def queue_depths(candidates: Sequence[Endpoint]) -> list[int]:
    worst = max((endpoint.metrics.waiting for endpoint in candidates if endpoint.metrics), default=0)
    return [endpoint.metrics.waiting if endpoint.metrics else worst for endpoint in candidates]


def kv_uses(candidates: Sequence[Endpoint]) -> list[float]:
    uses = [endpoint.metrics.kv_use if endpoint.metrics else None for endpoint in candidates]
    worst = max((use for use in uses if use is not None), default=0.0)
    return [worst if use is None else use for use in uses]


def loads(candidates: Sequence[Endpoint]) -> Sequence[float]:
    """Requests on each engine. One with no metrics is taken to have the mean of what outsiders sent."""
    known = [endpoint.outside for endpoint in candidates if endpoint.metrics]
    mean = sum(known) / len(known) if known else 0.0
    return [
        endpoint.in_flight + endpoint.peer_in_flight + (endpoint.outside if endpoint.metrics else mean)
        for endpoint in candidates
    ]
