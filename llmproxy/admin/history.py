"""The last minutes of traffic, for the dashboard's charts."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.telemetry.records import RequestRecord

STEP = 2.0
_POINTS = 150
# Each point covers this many steps, so that a few requests a second still draw a line.
_SMOOTHING = 5
_CACHE_STEPS = 30
_TTFTS_PER_STEP = 512


@dataclass(slots=True)
class _Bucket:
    """Counts the requests that ended in one step."""

    started: float
    requests: int = 0
    errors: int = 0
    ttfts: deque[float] = field(default_factory=lambda: deque(maxlen=_TTFTS_PER_STEP))


class _CacheCounts(NamedTuple):
    hits: float
    queries: float


class History:
    def __init__(self, endpoints: Callable[[], Iterable[Endpoint]]) -> None:
        self.points: deque[dict[str, Any]] = deque(maxlen=_POINTS)
        self._endpoints = endpoints
        self._bucket = _Bucket(time.monotonic())
        self._buckets = deque([self._bucket], maxlen=_SMOOTHING)
        # The readings of each engine's counters are kept oldest first.
        self._cache: dict[Endpoint, deque[_CacheCounts]] = {}

    def add(self, record: RequestRecord) -> None:
        bucket = self._bucket
        bucket.requests += 1
        if record.failed:
            bucket.errors += 1
        if record.first_token is not None:
            bucket.ttfts.append(record.first_token)

    def cache_hit_rate(self, endpoint: Endpoint) -> float | None:
        """Gives the rate of the last minute, or the rate since its start if the engine was idle."""
        recent = self._recent_cache(endpoint)
        metrics = endpoint.metrics
        if not recent.queries and metrics and metrics.cache_hits is not None:
            return _ratio(metrics.cache_hits, metrics.cache_queries or 0)
        return _ratio(recent.hits, recent.queries)

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(STEP)
            self.sample()

    def sample(self) -> None:
        self._read_caches()
        buckets = self._buckets
        seconds = max(time.monotonic() - buckets[0].started, STEP)
        ttfts = sorted(value for bucket in buckets for value in bucket.ttfts)
        caches = [self._recent_cache(endpoint) for endpoint in self._cache]
        cache_hits = sum(cache.hits for cache in caches)
        cache_queries = sum(cache.queries for cache in caches)
        self.points.append(
            {
                "time": round(time.time(), 1),
                "requests_per_s": round(sum(bucket.requests for bucket in buckets) / seconds, 2),
                "errors_per_s": round(sum(bucket.errors for bucket in buckets) / seconds, 2),
                "ttft_p50_s": _quantile(ttfts, 0.5),
                "ttft_p95_s": _quantile(ttfts, 0.95),
                "cache_hit_rate": _ratio(cache_hits, cache_queries),
            }
        )
        self._bucket = _Bucket(time.monotonic())
        buckets.append(self._bucket)

    def _read_caches(self) -> None:
        # The mapping is rebuilt, so that endpoints which have left are forgotten.
        earlier = self._cache
        self._cache = {}
        for endpoint in self._endpoints():
            metrics = endpoint.metrics
            if metrics and metrics.cache_hits is not None and metrics.cache_queries is not None:
                readings = earlier.get(endpoint) or deque(maxlen=_CACHE_STEPS)
                if readings and metrics.cache_queries < readings[-1].queries:
                    readings.clear()  # A counter falls only when the engine has restarted.
                readings.append(_CacheCounts(metrics.cache_hits, metrics.cache_queries))
                self._cache[endpoint] = readings

    def _recent_cache(self, endpoint: Endpoint) -> _CacheCounts:
        readings = self._cache.get(endpoint)
        if not readings:
            return _CacheCounts(0, 0)
        oldest = readings[0]
        newest = readings[-1]
        return _CacheCounts(newest.hits - oldest.hits, newest.queries - oldest.queries)


def _ratio(part: float, whole: float) -> float | None:
    return round(min(max(part / whole, 0), 1), 4) if whole > 0 else None


def _quantile(ordered: list[float], share: float) -> float | None:
    return round(ordered[int(len(ordered) * share)], 4) if ordered else None
