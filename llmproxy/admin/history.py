"""The last minutes of traffic, for the dashboard's charts."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.telemetry.records import RequestRecord

STEP = 2.0
_POINTS = 150
# Each point covers this many steps, so that a few requests a second still draw a line.
_SMOOTHING = 5
_CACHE_STEPS = 30
_TTFTS_PER_STEP = 512


class _Step:
    __slots__ = ("errors", "first_tokens", "requests", "started")

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.requests = self.errors = 0
        self.first_tokens: deque[float] = deque(maxlen=_TTFTS_PER_STEP)


class History:
    def __init__(self, endpoints: Callable[[], Iterable[Endpoint]]) -> None:
        self.points: deque[dict[str, Any]] = deque(maxlen=_POINTS)
        self._endpoints = endpoints
        self._step = _Step()
        self._steps = deque([self._step], maxlen=_SMOOTHING)
        # Readings of each engine's cache hits and queries, oldest first.
        self._cache: dict[Endpoint, deque[tuple[float, float]]] = {}

    def add(self, record: RequestRecord) -> None:
        step = self._step
        step.requests += 1
        if record.failed:
            step.errors += 1
        if record.first_token is not None:
            step.first_tokens.append(record.first_token)

    def cache_hit_rate(self, endpoint: Endpoint) -> float | None:
        """Over the last minute, or since the engine started if it had no prompt in that minute."""
        hits, queries = self._recent_cache(endpoint)
        if not queries and (metrics := endpoint.metrics) and metrics.cache_hits is not None:
            hits, queries = metrics.cache_hits, metrics.cache_queries or 0
        return _share(hits, queries)

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(STEP)
            self.sample()

    def sample(self) -> None:
        self._read_caches()
        steps = self._steps
        seconds = max(time.monotonic() - steps[0].started, STEP)
        first_tokens = sorted(value for step in steps for value in step.first_tokens)
        caches = [self._recent_cache(endpoint) for endpoint in self._cache]
        self.points.append(
            {
                "time": round(time.time(), 1),
                "requests_per_s": round(sum(step.requests for step in steps) / seconds, 2),
                "errors_per_s": round(sum(step.errors for step in steps) / seconds, 2),
                "ttft_p50_s": _quantile(first_tokens, 0.5),
                "ttft_p95_s": _quantile(first_tokens, 0.95),
                "cache_hit_rate": _share(sum(hits for hits, _ in caches), sum(asked for _, asked in caches)),
            }
        )
        self._step = _Step()
        steps.append(self._step)

    def _read_caches(self) -> None:
        earlier, self._cache = self._cache, {}
        for endpoint in self._endpoints():
            metrics = endpoint.metrics
            if metrics and metrics.cache_hits is not None and metrics.cache_queries is not None:
                readings = self._cache[endpoint] = earlier.get(endpoint) or deque(maxlen=_CACHE_STEPS)
                if readings and metrics.cache_queries < readings[-1][1]:
                    readings.clear()  # the engine has restarted
                readings.append((metrics.cache_hits, metrics.cache_queries))

    def _recent_cache(self, endpoint: Endpoint) -> tuple[float, float]:
        if not (readings := self._cache.get(endpoint)):
            return 0, 0
        return readings[-1][0] - readings[0][0], readings[-1][1] - readings[0][1]


def _share(part: float, whole: float) -> float | None:
    return round(min(max(part / whole, 0), 1), 4) if whole > 0 else None


def _quantile(ordered: list[float], share: float) -> float | None:
    return round(ordered[int(len(ordered) * share)], 4) if ordered else None
