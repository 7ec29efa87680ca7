"""Trimaran's LoadVariationRiskBalancing, with KV cache and request slots as the resources."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated
from weakref import WeakKeyDictionary

from pydantic import Field

from llmproxy.config.values import Count, Duration
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request

_MAX_SAMPLES = 4096


def _clamp(value: float, high: float = 1.0) -> float:
    return min(max(value, 0.0), high)


def mu_sigma(capacity: float, demand: float, mean: float, deviation: float) -> tuple[float, float]:
    """Gives the expected use and its standard deviation, each as a share of the capacity."""
    if capacity <= 0:
        return 0.0, 0.0
    return _clamp((mean + demand) / capacity), _clamp(deviation / capacity)


def resource_score(
    capacity: float, demand: float, mean: float, deviation: float, margin: float, sensitivity: float
) -> float:
    """Gives 0 to 100. A full but steady resource scores 50."""
    if capacity <= 0:
        return 0.0
    mu, sigma = mu_sigma(capacity, max(demand, 0), _clamp(mean, capacity), _clamp(deviation, capacity))
    if sensitivity >= 0:
        sigma **= 1 / sensitivity if sensitivity else math.inf
    return 100 * (1 - (mu + _clamp(margin * sigma)) / 2)


def combined_score(resource_scores: Sequence[float]) -> int:
    """Gives the lowest score, rounded half up. With none it gives 0, which ranks last but stays eligible."""
    return math.floor(min(resource_scores, default=0) + 0.5)


class _Window:
    """Mean and standard deviation of recent samples, kept as running sums."""

    def __init__(self) -> None:
        self.samples: deque[tuple[float, float]] = deque()
        self.mean = 0.0
        self.deviation = 0.0
        self._sum = 0.0
        self._squares = 0.0

    def add(self, value: float, now: float, length: float) -> None:
        self.samples.append((now, value))
        self._sum += value
        self._squares += value * value
        while self.samples[0][0] < now - length or len(self.samples) > _MAX_SAMPLES:
            _, old = self.samples.popleft()
            self._sum -= old
            self._squares -= old * old
        self.mean = self._sum / len(self.samples)
        self.deviation = math.sqrt(max(self._squares / len(self.samples) - self.mean**2, 0))


@dataclass
class _History:
    kv_use: _Window = field(default_factory=_Window)
    requests: _Window = field(default_factory=_Window)
    # The gauges do not yet show what was sent since the last scrape.
    unscraped_requests: int = 0
    unscraped_tokens: int = 0


@dataclass(eq=False)
class LoadVariationRisk:
    margin: Annotated[float, Field(ge=0)] = 1.0
    sensitivity: Annotated[float, Field(ge=0)] = 1.0
    window: Duration = 60
    # An engine runs this many requests at once. The default is the pool's max_in_flight.
    slots: Count | None = None

    def __post_init__(self) -> None:
        self._histories: WeakKeyDictionary[Endpoint, _History] = WeakKeyDictionary()

    def scraped(self, endpoint: Endpoint) -> None:
        if metrics := endpoint.metrics:
            history = self._histories.setdefault(endpoint, _History())
            now = endpoint.scraped_at
            history.requests.add(metrics.running + metrics.waiting, now, self.window)
            if metrics.kv_use is not None:
                history.kv_use.add(metrics.kv_use, now, self.window)
            history.unscraped_requests = 0
            history.unscraped_tokens = 0

    def picked(self, request: Request, endpoint: Endpoint) -> None:
        if history := self._histories.get(endpoint):
            history.unscraped_requests += 1
            history.unscraped_tokens += request.prompt_tokens + request.max_tokens

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float]:
        return [combined_score(self._resource_scores(request, endpoint)) / 100 for endpoint in candidates]

    def _resource_scores(self, request: Request, endpoint: Endpoint) -> list[float]:
        history = self._histories.get(endpoint)
        if not history or not endpoint.metrics:
            return []
        resources: list[tuple[float, float, _Window]] = []
        if history.kv_use.samples:
            tokens = request.prompt_tokens + request.max_tokens + history.unscraped_tokens
            resources.append((1, tokens / endpoint.kv_tokens, history.kv_use))
        if slots := self.slots or endpoint.config.max_in_flight:
            resources.append((slots, 1 + history.unscraped_requests, history.requests))
        return [
            resource_score(capacity, demand, past.mean, past.deviation, self.margin, self.sensitivity)
            for capacity, demand, past in resources
        ]
