"""The last minutes of traffic, for the dashboard's charts, the verdict and each endpoint's speed.

Requests are counted in steps of the wall clock. Tallies of one step add up, so a replica that is given the
others' tallies has the history of the whole gateway, and keeps it when one of them dies.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, NonNegativeInt

from llmproxy.admin.failures import has_failed
from llmproxy.admin.speeds import Sample, Speeds
from llmproxy.contract import CLIENT_LEFT
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.telemetry.records import RequestRecord

STEP = 2.0
_POINTS = 150
# Each point's rates and times cover this many steps, so that a few requests a second still draw a line.
_SMOOTHING = 5
_ENDPOINT_STEPS = 30
_MINUTE = 60.0
_SAMPLES_PER_STEP = 3  # of one server and model
# With these the gateway tells a client that its key may not do this, or not now.
_REFUSALS = (403, 429)
# A step is shown once the others' tallies have had this share of the next step to arrive.
_SETTLING = 0.15

# How often each time was seen, in microseconds. Times have two significant digits, which bounds its size.
_Histogram = dict[NonNegativeInt, NonNegativeInt]

K = TypeVar("K")


class Tally(BaseModel):
    """Counts the requests that ended in one step."""

    step: int
    requests: NonNegativeInt = 0
    errors: NonNegativeInt = 0
    resumed: NonNegativeInt = 0
    fell_back: NonNegativeInt = 0
    first_tokens: _Histogram = {}
    samples: list[Sample] = []
    refused: dict[str, dict[str, NonNegativeInt]] = {}  # by key and error code
    demoted: dict[str, NonNegativeInt] = {}  # by key
    cache_hit_rate: float | None = None  # It is read from the engines, so it does not add up.

    def add(self, other: "Tally") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.resumed += other.resumed
        self.fell_back += other.fell_back
        _add_counts(self.first_tokens, other.first_tokens)
        _add_counts(self.demoted, other.demoted)
        for key, codes in other.refused.items():
            _add_counts(self.refused.setdefault(key, {}), codes)


class _CacheCounts(NamedTuple):
    hits: float
    queries: float


class History:
    """The tallies of the last few minutes, and the figures that are drawn from them."""

    def __init__(
        self, endpoints: Callable[[], Iterable[Endpoint]], clock: Callable[[], float] = time.time
    ) -> None:
        self._endpoints = endpoints
        self.clock = clock
        self.speeds = Speeds()
        self._sampled: dict[Hashable, int] = {}  # It counts this step's samples.
        self._own = Tally(step=self._step_now())
        self._requests = 0  # It belongs to our own tally, whose fields are slow to set.
        self._first_step = self._own.step
        self._tallies: dict[int, Tally] = {}  # by step
        self._points: dict[int, dict[str, Any]] = {}  # It holds those that no tally has changed since.
        # The readings of each engine's counters are kept oldest first.
        self._cache: dict[Endpoint, deque[_CacheCounts]] = {}

    def add(self, record: RequestRecord) -> None:
        tally = self._own
        self._requests += 1
        if has_failed(record):
            tally.errors += 1
            if record.key_name and record.error and record.status in _REFUSALS and not record.endpoint:
                _add_counts(tally.refused.setdefault(record.key_name, {}), {record.error: 1})
        elif not record.stream and record.metered and record.endpoint and _was_served_at_once(record):
            seconds = (record.duration or 0.0) - record.queued
            self._sample(record, record.endpoint, seconds, record.metered.output)
        if record.is_demoted:
            _add_counts(tally.demoted, {record.key_name: 1})
        if "resumed" in record.resumes:
            tally.resumed += 1
        if record.fallbacks:
            tally.fell_back += 1
        if record.first_token is None:
            return
        _observe(tally.first_tokens, record.first_token)
        for attempt in record.attempts:
            if attempt.first_token is not None and (endpoint := attempt.decision.chosen):
                self._sample(record, endpoint, attempt.first_token, None)

    def _sample(self, record: RequestRecord, endpoint: Endpoint, seconds: float, tokens: int | None) -> None:
        work = endpoint.url, record.target, tokens is None
        if (taken := self._sampled.get(work, 0)) < _SAMPLES_PER_STEP:
            self._sampled[work] = taken + 1
            uncached = max(record.prompt_tokens - record.predicted_cached, 0)
            rounded = _microseconds(seconds) / 1e6
            self._own.samples.append(Sample(endpoint.url, record.target, rounded, tokens, uncached))

    def merge(self, tally: Tally) -> None:
        """Adds another replica's tally. If that machine's clock is off, it counts for the step just ended."""
        latest = self._step_now() - 1
        self._add_to_step(tally.step if abs(tally.step - latest) <= 1 else latest, tally)

    def past(self) -> list[Tally]:
        return list(self._tallies.values())

    def adopt_past(self, tallies: Iterable[Tally]) -> None:
        """Takes from another replica the steps that ended before this one began."""
        for tally in sorted(tallies, key=lambda tally: tally.step):
            if self._first_step - _POINTS <= tally.step < self._first_step:
                self._tallies[tally.step] = tally
                self.speeds.add(tally.samples, (tally.step + 1) * STEP)
        self._points.clear()

    @property
    def points(self) -> list[dict[str, Any]]:
        end = int(self.clock() / STEP - _SETTLING)
        steps = [step for step in sorted(self._tallies) if step < end][-_POINTS:]
        self._points = {step: self._points.get(step) or self._point(step) for step in steps}
        return list(self._points.values())

    def last_minute(self) -> Tally:
        now = self._step_now()
        total = Tally(step=now)
        for tally in self._between(now - round(_MINUTE / STEP), now):
            total.add(tally)
        return total

    def first_token_p50(self, endpoint: Endpoint) -> float | None:
        return self.speeds.first_token_p50(endpoint.url, self.clock())

    def cache_hit_rate(self, endpoint: Endpoint) -> float | None:
        """Gives the rate of the last minute, or the rate since its start if the engine was idle."""
        recent = self._recent_cache(endpoint)
        metrics = endpoint.metrics
        if not recent.queries and metrics and metrics.cache_hits is not None:
            return _ratio(metrics.cache_hits, metrics.cache_queries or 0)
        return _ratio(recent.hits, recent.queries)

    async def until_step_is_over(self) -> None:
        while self._step_now() == self._own.step:
            await asyncio.sleep(STEP - self.clock() % STEP)

    def end_step(self) -> Tally:
        """Gives our own tally of the step, for the other replicas."""
        ended = self._own
        ended.requests, self._requests = self._requests, 0
        now = self._step_now()
        self._own = Tally(step=now)
        self._sampled.clear()
        self.speeds.forget_old(self.clock())
        self._read_caches()
        caches = [self._recent_cache(endpoint) for endpoint in self._cache]
        total = self._add_to_step(ended.step, ended)
        total.cache_hit_rate = _ratio(sum(each.hits for each in caches), sum(each.queries for each in caches))
        self._tallies = {tally.step: tally for tally in self._between(now - _POINTS - _SMOOTHING, now)}
        for tally in self._tallies.values():
            if tally.step < now - _ENDPOINT_STEPS:
                tally.samples.clear()  # A newcomer needs only the latest.
        return ended

    def _step_now(self) -> int:
        return int(self.clock() / STEP)

    def _between(self, first: int, last: int) -> list[Tally]:
        return [self._tallies[step] for step in range(first, last + 1) if step in self._tallies]

    def _add_to_step(self, step: int, tally: Tally) -> Tally:
        total = self._tallies.setdefault(step, Tally(step=step))
        total.add(tally)
        total.samples += tally.samples
        self.speeds.add(tally.samples, (step + 1) * STEP)
        for changed in range(step, step + _SMOOTHING):
            self._points.pop(changed, None)
        return total

    def _point(self, step: int) -> dict[str, Any]:
        tallies = self._between(step - _SMOOTHING + 1, step)
        seconds = (step - tallies[0].step + 1) * STEP
        times: _Histogram = {}
        for tally in tallies:
            _add_counts(times, tally.first_tokens)
        own = tallies[-1]
        return {
            "time": round((step + 1) * STEP, 1),
            "requests": own.requests,
            "errors": own.errors,
            "resumed": own.resumed,
            "fell_back": own.fell_back,
            "requests_per_s": round(sum(tally.requests for tally in tallies) / seconds, 2),
            "errors_per_s": round(sum(tally.errors for tally in tallies) / seconds, 2),
            "ttft_p50_s": _quantile(times, 0.5),
            "ttft_p95_s": _quantile(times, 0.95),
            "cache_hit_rate": own.cache_hit_rate,
        }

    def _read_caches(self) -> None:
        # The mapping is rebuilt, so that endpoints which have left are forgotten.
        earlier = self._cache
        self._cache = {}
        for endpoint in self._endpoints():
            metrics = endpoint.metrics
            if metrics and metrics.cache_hits is not None and metrics.cache_queries is not None:
                readings = earlier.get(endpoint) or deque(maxlen=_ENDPOINT_STEPS)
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


def _was_served_at_once(record: RequestRecord) -> bool:
    """Only then does the request's time say how quick its server is."""
    return len(record.attempts) == 1 and record.status != CLIENT_LEFT and not record.error


def _ratio(part: float, whole: float) -> float | None:
    return round(min(max(part / whole, 0), 1), 4) if whole > 0 else None


def _microseconds(seconds: float) -> int:
    """Rounds to two significant digits."""
    microseconds = max(round(seconds * 1e6), 0)
    return round(microseconds, 2 - len(str(microseconds)))


def _observe(histogram: _Histogram, seconds: float) -> None:
    rounded = _microseconds(seconds)
    histogram[rounded] = histogram.get(rounded, 0) + 1


def _add_counts(total: dict[K, int], more: dict[K, int]) -> None:
    for value, count in more.items():
        total[value] = total.get(value, 0) + count


def _quantile(histogram: _Histogram, share: float) -> float | None:
    to_pass = int(sum(histogram.values()) * share)
    for microseconds in sorted(histogram):
        to_pass -= histogram[microseconds]
        if to_pass < 0:
            return microseconds / 1e6
    return None
