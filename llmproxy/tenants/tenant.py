"""The limits of one key name, and what its running requests hold of them on all replicas."""

from collections.abc import Sequence
from typing import NamedTuple

from llmproxy.config.schema import ClientKey
from llmproxy.tenants.bucket import BUDGETS, Bucket

MAX_CONCURRENT = "max_concurrent"


class Amount(NamedTuple):
    running: int = 0  # It counts towards `max_concurrent`, and the other two towards budgets.
    requests: int = 0
    tokens: int = 0

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self[0] - other[0], self[1] - other[1], self[2] - other[2])


NOTHING = Amount()


class Shortfall(NamedTuple):
    """Why a request does not fit now."""

    name: str  # The config key of the limit.
    limit: int
    wait: float  # The seconds until it fits, if the key sends nothing else.


class Tenant:
    def __init__(self, name: str) -> None:
        self.name = name
        self.buckets: dict[str, Bucket] = {}  # by the budget's name
        self.held_here = NOTHING
        self.held_by_peers = NOTHING

    def configure(self, entries: Sequence[ClientKey], now: float) -> None:
        """The entries of a key that is being rotated have one budget, with the lowest limit that any sets."""
        self.refill(now)
        buckets = {}
        for budget in BUDGETS:
            if limits := [limit for entry in entries if (limit := getattr(entry, budget.name))]:
                buckets[budget.name] = self.buckets.get(budget.name) or Bucket(budget, min(limits), now)
                buckets[budget.name].set_limit(min(limits))
        self.buckets = buckets
        self._update_reserved()

    @property
    def running(self) -> int:
        return self.held_here.running + self.held_by_peers.running

    def refill(self, now: float) -> None:
        for bucket in self.buckets.values():
            bucket.refill(now)

    def shortfall(self, amount: Amount, max_concurrent: int | None, now: float) -> Shortfall | None:
        """Of several budgets that are short, it names the one that takes the longest to refill."""
        if max_concurrent and self.running + amount.running > max_concurrent:
            return Shortfall(MAX_CONCURRENT, max_concurrent, 1)
        self.refill(now)
        longest = None
        for name, bucket in self.buckets.items():
            needed = getattr(amount, bucket.budget.unit)
            if needed and (wait := bucket.seconds_until(needed)) > (longest.wait if longest else 0):
                longest = Shortfall(name, bucket.limit, wait)
        return longest

    def hold(self, amount: Amount, now: float) -> None:
        self.refill(now)
        self.held_here = self.held_here.plus(amount)
        self._update_reserved()

    def settle(self, held: Amount, cost: Amount, now: float) -> dict[str, float]:
        """Gives back what a request held, and charges its cost. Returns what each budget was charged.

        A budget of which the request held nothing is emptied at most. That request was demoted and ran on
        spare capacity, so it must not leave its key in debt.
        """
        self.refill(now)
        charged: dict[str, float] = {}
        for name, bucket in self.buckets.items():
            charge = getattr(cost, bucket.budget.unit)
            if not getattr(held, bucket.budget.unit):
                charge = min(charge, max(bucket.remaining, 0))
            bucket.owed += charge
            charged[name] = charge
        self.held_here = self.held_here.minus(held)
        self._update_reserved()
        return charged

    def change_held_by_peers(self, change: Amount, now: float) -> None:
        self.refill(now)
        self.held_by_peers = self.held_by_peers.plus(change)
        self._update_reserved()

    def _update_reserved(self) -> None:
        held = self.held_here.plus(self.held_by_peers)
        for bucket in self.buckets.values():
            bucket.reserved = getattr(held, bucket.budget.unit)
