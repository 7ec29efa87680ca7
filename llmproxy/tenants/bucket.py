"""One budget of one key, as a token bucket. It holds a period's allowance, and refills at an even rate."""

from typing import Literal, NamedTuple


class Budget(NamedTuple):
    name: str  # The config key that sets its limit.
    unit: Literal["requests", "tokens"]
    period: float


BUDGETS = (
    Budget("requests_per_minute", "requests", 60),
    Budget("tokens_per_minute", "tokens", 60),
    Budget("tokens_per_day", "tokens", 86400),
)


class Bucket:
    """What is missing from a full bucket is `owed` plus `reserved`.

    The two are kept apart so that a reservation can be given back. The bucket refills while requests run,
    so `owed` may fall below zero by as much as is reserved.
    """

    def __init__(self, budget: Budget, limit: int, now: float) -> None:
        self.budget = budget
        self.limit = limit
        self.owed = 0.0
        self.reserved = 0
        self._refilled_at = now

    @property
    def remaining(self) -> float:
        """It is negative if requests turned out to cost more than there was."""
        return self.limit - max(self.owed + self.reserved, 0)

    def refill(self, now: float) -> None:
        self.owed = max(self.owed - (now - self._refilled_at) * self._rate, -self.reserved)
        self._refilled_at = now

    def seconds_until(self, remaining: float) -> float:
        return max(remaining - self.remaining, 0) / self._rate

    def set_limit(self, limit: int) -> None:
        if limit != self.limit:
            # What was spent under a far higher limit would otherwise take many periods to refill.
            self.owed = min(self.owed, limit)
            self.limit = limit

    def catch_up(self, owed: float, limit: int, age: float) -> None:
        """Takes on what another replica found to be owed `age` seconds ago, if that is more."""
        if limit != self.limit:
            owed = min(owed, self.limit)
        self.owed = max(self.owed, owed - age * self._rate)

    @property
    def _rate(self) -> float:
        return self.limit / self.budget.period
