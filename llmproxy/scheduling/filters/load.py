"""Filters on the scraped queue and KV gauges. Each one's `__str__` says what it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import NonNegativeInt

from llmproxy.config.values import Fraction
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.gauges import kv_uses, queue_depths
from llmproxy.scheduling.request import Request


def _at_most(limit: float, values: Sequence[float], candidates: Sequence[Endpoint]) -> list[Endpoint]:
    return [endpoint for endpoint, value in zip(candidates, values, strict=True) if value <= limit]


@dataclass(frozen=True)
class LowQueue:
    threshold: NonNegativeInt = 128

    def __str__(self) -> str:
        return f"keeps endpoints with at most {self.threshold} waiting"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return _at_most(self.threshold, queue_depths(candidates), candidates)


@dataclass(frozen=True)
class HasCapacity:
    queue_threshold: NonNegativeInt = 5
    kv_threshold: Fraction = 0.8

    def __str__(self) -> str:
        return f"keeps endpoints with at most {self.queue_threshold} waiting and KV use {self.kv_threshold}"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        gauges = zip(candidates, queue_depths(candidates), kv_uses(candidates), strict=True)
        return [
            endpoint
            for endpoint, waiting, kv_use in gauges
            if waiting <= self.queue_threshold and kv_use <= self.kv_threshold
        ]


class LeastQueue:
    def __str__(self) -> str:
        return "keeps the n endpoints' lowest nth of the range of queue depths"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        depths = queue_depths(candidates)
        limit = min(depths) + (max(depths) - min(depths)) // len(depths)
        return _at_most(limit, depths, candidates)


class LeastKvCache:
    def __str__(self) -> str:
        return "keeps the n endpoints' lowest nth of the range of KV use"

    def filter(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        uses = kv_uses(candidates)
        limit = min(uses) + (max(uses) - min(uses)) / len(uses)
        return _at_most(limit, uses, candidates)
