"""Scraped gauges for a set of candidates. A missing gauge is filled from the others, not read as idle."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint


def queue_depths(candidates: Sequence[Endpoint]) -> list[int]:
    worst = max((endpoint.metrics.waiting for endpoint in candidates if endpoint.metrics), default=0)
    return [endpoint.metrics.waiting if endpoint.metrics else worst for endpoint in candidates]


def kv_uses(candidates: Sequence[Endpoint]) -> list[float]:
    uses = [endpoint.metrics.kv_use if endpoint.metrics else None for endpoint in candidates]
    worst = max((use for use in uses if use is not None), default=0.0)
    return [worst if use is None else use for use in uses]


def stand_in(candidates: Sequence[Endpoint]) -> Endpoint | None:
    """Gives the median endpoint by outside load, whose gauges count for those that have none."""
    known = [endpoint for endpoint in candidates if endpoint.metrics]
    known.sort(key=lambda endpoint: endpoint.outside)
    return known[len(known) // 2] if known else None
