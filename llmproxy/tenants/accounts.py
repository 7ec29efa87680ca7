"""All that the proxy keeps about its keys' use: limits, the ledger, and the means to estimate tokens."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from prometheus_client import Metric

from llmproxy.clock import Clock
from llmproxy.config.schema import Auth, ClientKey
from llmproxy.fleet.catalog import UNLISTED
from llmproxy.scheduling.request import Request
from llmproxy.telemetry.metrics import family
from llmproxy.tenants.estimates import ModelEstimates
from llmproxy.tenants.ledger import Ledger, Period, Rows
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.reservation import OverLimitCounts, Reservation

POST_INTERVAL = 0.25
_MAX_MODELS = 1024


class Archive(Protocol):
    is_store: bool  # Otherwise it is the data folder.

    async def add_others(self, periods: Sequence[Period], totals: Rows) -> bool:
        """Adds what other processes served, past ones included. False if that cannot be known now."""


class Totals(NamedTuple):
    rows: Rows
    covers_deployment: bool  # Otherwise it has only what this replica served.


class Accounts:
    def __init__(self, charge_share: Callable[[Request, float], None], clock: Clock = time.monotonic) -> None:
        """`charge_share` corrects what a request was expected to take of its key's share of the fleet."""
        self.charge_share = charge_share
        self.limits = Limits(clock)
        self.ledger = Ledger()
        self.archive: Archive | None = None
        self._keys: dict[str, ClientKey] = {}  # the last entry of each name
        self._over_limit: OverLimitCounts = Counter()
        self._estimates: dict[tuple[str, str], ModelEstimates] = {}  # by pool and model

    def configure(self, config: Auth) -> None:
        self._keys = {key.name: key for key in config.keys}
        self.limits.configure(config.keys)

    def reservation_for(self, key: ClientKey) -> Reservation | None:
        """None for a key without limits."""
        tenant = self.limits.tenants.get(key.name)
        return Reservation(self.limits, tenant, key, self._over_limit) if tenant else None

    def estimates_for(self, request: Request) -> ModelEstimates:
        # A client can make up any number of unlisted names, so those share one entry.
        name = request.pool.name, UNLISTED if request.label is UNLISTED else request.model
        if name not in self._estimates:
            if len(self._estimates) >= _MAX_MODELS:
                del self._estimates[next(iter(self._estimates))]
            self._estimates[name] = ModelEstimates()
        return self._estimates[name]

    async def post_forever(self) -> None:
        while True:
            await asyncio.sleep(POST_INTERVAL)
            self.ledger.post(time.time())

    async def totals(self, periods: Sequence[Period]) -> Totals:
        rows: Rows = {}
        covers_deployment = bool(self.archive and await self.archive.add_others(periods, rows))
        if not covers_deployment:
            rows.clear()
        self.ledger.post(time.time())
        await self.ledger.add_up(periods, rows)
        return Totals(rows, covers_deployment)

    def describe_keys(self) -> list[dict[str, Any]]:
        """Gives each key's limits, and what is left of them in the whole deployment."""
        now = self.limits.clock()
        described = []
        for name, key in self._keys.items():
            budgets = {}
            if tenant := self.limits.tenants.get(name):
                tenant.refill(now)
                for budget, bucket in tenant.buckets.items():
                    budgets[budget] = {"limit": bucket.limit, "remaining": max(int(bucket.remaining), 0)}
            described.append(
                {
                    "name": name,
                    "weight": key.weight,
                    "over_limit": key.over_limit,
                    "max_concurrent": key.max_concurrent,
                    "budgets": budgets,
                }
            )
        return described

    def metrics(self) -> Iterator[Metric]:
        budgets = [
            ((key["name"], name), budget)
            for key in self.describe_keys()
            for name, budget in key["budgets"].items()
        ]
        yield family(
            "gauge",
            "budget_limit",
            "The size of a key's budget.",
            "key budget",
            ((labels, budget["limit"]) for labels, budget in budgets),
        )
        yield family(
            "gauge",
            "budget_remaining",
            "What is left of it, over all replicas.",
            "key budget",
            ((labels, budget["remaining"]) for labels, budget in budgets),
        )
        yield family(
            "counter",
            "over_budget_requests",
            "Requests that were rejected or demoted for a budget.",
            "key budget action",
            self._over_limit.items(),
        )
