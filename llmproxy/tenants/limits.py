"""Holds the keys to their limits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Protocol

from llmproxy.clock import Clock
from llmproxy.config.schema import ClientKey
from llmproxy.tenants.tenant import Amount, Shortfall, Tenant


class Arbiter(Protocol):
    """Decides among gateways that draw on the same limits."""

    def has_rivals(self) -> bool:
        """Whether another gateway may be reserving at this moment, and can be heard."""

    async def reserve(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        """Calls `Limits.reserve_now` when it is this request's turn, unless it is sure to fall short."""

    def note_change(self, tenant: Tenant, charged: Mapping[str, float]) -> None:
        """Is told whenever what a tenant holds here changes, with what was charged to each budget."""


class Limits:
    """The tenants of all keys that have a limit, and the way to reserve from them."""

    def __init__(self, clock: Clock = monotonic) -> None:
        self.clock = clock
        self.tenants: dict[str, Tenant] = {}
        self.arbiter: Arbiter | None = None
        self.charged: set[str] | None = None  # If it is set, each name that is charged is added to it.

    def configure(self, keys: Sequence[ClientKey]) -> None:
        """A name that stays keeps what it has spent."""
        by_name = defaultdict(list)
        for key in keys:
            by_name[key.name].append(key)
        tenants = {}
        for name, entries in by_name.items():
            if any(entry.has_budget or entry.max_concurrent for entry in entries):
                tenants[name] = self.tenants.get(name) or Tenant(name)
                tenants[name].configure(entries, self.clock())
        self.tenants = tenants

    @property
    def is_shared(self) -> bool:
        """Whether `reserve` may wait. While this is False, `reserve_now` does just the same."""
        return self.arbiter is not None and self.arbiter.has_rivals()

    async def reserve(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        """Holds the amount until `settle`, or else says why not."""
        if self.arbiter and self.is_shared and (max_concurrent or amount.requests):
            return await self.arbiter.reserve(tenant, amount, max_concurrent)
        return self.reserve_now(tenant, amount, max_concurrent)

    def reserve_now(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        """Does what `reserve` does, by what is known here at this moment."""
        now = self.clock()
        if shortfall := tenant.shortfall(amount, max_concurrent, now):
            return shortfall
        tenant.hold(amount, now)
        if self.arbiter:
            self.arbiter.note_change(tenant, {})
        return None

    def settle(self, tenant: Tenant, held: Amount, cost: Amount) -> None:
        charged = tenant.settle(held, cost, self.clock())
        if charged and self.charged is not None:
            self.charged.add(tenant.name)
        if self.arbiter:
            self.arbiter.note_change(tenant, charged)
