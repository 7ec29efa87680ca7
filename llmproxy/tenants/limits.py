"""Holds the keys to their limits, together with the other replicas.

Every replica keeps a copy of each tenant, and reports what it holds and charges. A bus carries the reports,
and gives them to all replicas in one order, the sender included. That order settles a race for the last of a
limit: a claim is decided when its report comes back, and yields to all that was reported before it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

from llmproxy.config.schema import ClientKey
from llmproxy.tenants.report import BudgetRows, HeldRow, Report
from llmproxy.tenants.tenant import MAX_CONCURRENT, NOTHING, Amount, Shortfall, Tenant

PEER_LIFETIME = 3.0
_MAX_PEERS = 1024


class Carrier(Protocol):
    """What carries the reports."""

    timeout: float  # The longest that a request may wait for it.

    @property
    def up(self) -> bool: ...

    def expect_report(self) -> None:
        """Is told that a request waits for the next report."""


@dataclass(slots=True)
class _Peer:
    heard_at: float
    held: dict[Tenant, Amount] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class _Claim:
    tenant: Tenant
    amount: Amount
    max_concurrent: int | None
    report: int  # The number of the first report that includes it.
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    shortfall: Shortfall | None = None


class Limits:
    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}  # Only keys with a limit have one.
        self.bus: Carrier | None = None
        self.has_news = asyncio.Event()  # It is set until `take_report` is called.
        self._peers: dict[str, _Peer] = {}
        self._report_arrived = asyncio.Event()
        self._claims: dict[_Claim, None] = {}  # These are undecided, the oldest first.
        self._claimed: dict[Tenant, Amount] = {}  # their sums
        self._news: defaultdict[Tenant, dict[str, float]] = defaultdict(dict)  # with unreported charges
        self._reports = 0

    def configure(self, keys: Sequence[ClientKey]) -> None:
        """A name that stays keeps what it has spent."""
        by_name = defaultdict(list)
        for key in keys:
            by_name[key.name].append(key)
        tenants = {}
        for name, entries in by_name.items():
            if any(entry.has_budget or entry.max_concurrent for entry in entries):
                tenants[name] = self.tenants.get(name) or Tenant(name)
                tenants[name].configure(entries, monotonic())
        self.tenants = tenants

    @property
    def peers(self) -> int:
        return len(self._peers)

    # A request's side.

    async def reserve(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        """Holds the amount until `settle`, or else says why not."""
        bus = self.bus
        if not (bus and bus.up and self._peers and (max_concurrent or amount.requests)):
            return self._reserve_now(tenant, amount, max_concurrent)
        try:
            async with asyncio.timeout(bus.timeout):
                return await self._reserve_in_order(bus, tenant, amount, max_concurrent)
        except TimeoutError:
            return self._reserve_now(tenant, amount, max_concurrent)

    def settle(self, tenant: Tenant, held: Amount, cost: Amount) -> None:
        charged = tenant.settle(held, cost, monotonic())
        if self.bus:
            unreported = self._note_change(tenant)
            for name, charge in charged.items():
                unreported[name] = unreported.get(name, 0) + charge

    async def _reserve_in_order(
        self, bus: Carrier, tenant: Tenant, amount: Amount, max_concurrent: int | None
    ) -> Shortfall | None:
        while True:
            shortfall = self._shortfall_behind_claims(tenant, amount, max_concurrent)
            if shortfall is None:
                if await self._claim(tenant, amount, max_concurrent):
                    return None
            elif self._is_in_doubt(tenant, shortfall):
                bus.expect_report()
                await self._report_arrived.wait()
            else:
                return shortfall

    def _is_in_doubt(self, tenant: Tenant, shortfall: Shortfall) -> bool:
        """Says whether the next reports may take back a refusal, or shorten its wait."""
        if shortfall.name == MAX_CONCURRENT:
            return True  # A client's next request can overtake the news that its last one has ended.
        if tenant in self._claimed:
            return True
        # Peers report their undecided claims as held. If that overdraws a budget, some are about to lose.
        is_overdrawn = any(bucket.remaining < 0 for bucket in tenant.buckets.values())
        return is_overdrawn and tenant.held_by_peers.requests > 0

    async def _claim(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> bool:
        """Gives True if the amount is now held."""
        claim = self._open_claim(tenant, amount, max_concurrent)
        try:
            await claim.decided.wait()
        except asyncio.CancelledError:
            self._withdraw(claim)
            raise
        return claim.shortfall is None

    def _reserve_now(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        now = monotonic()
        if shortfall := tenant.shortfall(amount, max_concurrent, now):
            return shortfall
        tenant.hold(amount, now)
        if self.bus:
            self._note_change(tenant)
        return None

    def _shortfall_behind_claims(
        self, tenant: Tenant, amount: Amount, max_concurrent: int | None
    ) -> Shortfall | None:
        claimed = self._claimed.get(tenant, NOTHING)
        if not amount.requests:
            claimed = Amount(claimed.running)
        return tenant.shortfall(amount.plus(claimed), max_concurrent, monotonic())

    def _open_claim(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> _Claim:
        claim = _Claim(tenant, amount, max_concurrent, self._reports + 1)
        self._claims[claim] = None
        self._claimed[tenant] = self._claimed.get(tenant, NOTHING).plus(amount)
        self._note_change(tenant)
        return claim

    def _close_claim(self, claim: _Claim) -> None:
        del self._claims[claim]
        if (rest := self._claimed.pop(claim.tenant).minus(claim.amount)) != NOTHING:
            self._claimed[claim.tenant] = rest
        self._note_change(claim.tenant)

    def _withdraw(self, claim: _Claim) -> None:
        if not claim.decided.is_set():
            self._close_claim(claim)
        elif not claim.shortfall:
            self.settle(claim.tenant, claim.amount, NOTHING)

    def _note_change(self, tenant: Tenant) -> dict[str, float]:
        self.has_news.set()
        return self._news[tenant]

    # The bus's side.

    def take_report(self, at: int, *, whole: bool, leaving: bool = False) -> Report:
        """A report is never sent twice. If one is lost, the next whole one makes up for it."""
        now, news = monotonic(), self._news
        self._news = defaultdict(dict)
        self.has_news.clear()
        self._reports += 1
        keys: dict[str, tuple[HeldRow, BudgetRows]] = {}
        for tenant in self.tenants.values() if whole else filter(self._is_current, news):
            tenant.refill(now)
            held = tenant.held_here.plus(self._claimed.get(tenant, NOTHING))
            charged = news.get(tenant, {})
            if tenant in news or held != NOTHING or any(each.owed > 0 for each in tenant.buckets.values()):
                keys[tenant.name] = (
                    held,
                    {
                        name: (bucket.limit, round(bucket.owed, 3), charged.get(name, 0.0))
                        for name, bucket in tenant.buckets.items()
                    },
                )
        return Report.model_construct(
            v=1, at=at, number=self._reports, whole=whole, leaving=leaving, keys=keys, is_copy=False
        )

    def own_report_came_back(self, number: int) -> None:
        """Call it before any later report is applied."""
        for claim in [claim for claim in self._claims if claim.report <= number]:
            self._close_claim(claim)
            claim.shortfall = self._reserve_now(claim.tenant, claim.amount, claim.max_concurrent)
            claim.decided.set()
        self._wake_waiters()

    def apply_report(self, sender: str, report: Report, sent_at: float, *, is_history: bool) -> None:
        """The charges of a report from before we joined are passed over, since what is owed includes them."""
        is_alive = not report.leaving and sent_at > monotonic() - PEER_LIFETIME
        if is_alive and sender not in self._peers and len(self._peers) < _MAX_PEERS:
            self._peers[sender] = _Peer(sent_at)
        held = {}
        for name, (held_row, budgets) in report.keys.items():
            if tenant := self.tenants.get(name):
                held[tenant] = Amount(*held_row)
                self.apply_budgets(tenant, budgets, sent_at, is_history=is_history)
        if peer := self._peers.get(sender):
            peer.heard_at = sent_at
            _set_held(peer, dict.fromkeys(peer.held, NOTHING) | held if report.whole else held)
            if not is_alive:
                self._forget(sender)
        self._wake_waiters()

    def apply_budgets(self, tenant: Tenant, rows: BudgetRows, sent_at: float, *, is_history: bool) -> None:
        now = monotonic()
        tenant.refill(now)
        for name, (limit, owed, charged) in rows.items():
            if bucket := tenant.buckets.get(name):
                bucket.owed += 0 if is_history else charged
                bucket.catch_up(owed, limit, now - sent_at)

    def forget_refilled_charges(self) -> None:
        """Call it after an outage, or the others would be charged at once for all that it lasted."""
        for tenant, charged in self._news.items():
            tenant.refill(monotonic())
            for name in charged.keys() & tenant.buckets.keys():
                charged[name] = min(charged[name], max(tenant.buckets[name].owed, 0))

    def expire_peers(self) -> None:
        """Gives back what silent replicas held."""
        cutoff = monotonic() - PEER_LIFETIME
        for sender in [sender for sender, peer in self._peers.items() if peer.heard_at <= cutoff]:
            self._forget(sender)

    def _wake_waiters(self) -> None:
        self._report_arrived.set()
        self._report_arrived.clear()

    def _forget(self, sender: str) -> None:
        peer = self._peers.pop(sender)
        _set_held(peer, dict.fromkeys(peer.held, NOTHING))

    def _is_current(self, tenant: Tenant) -> bool:
        """A request may outlast its key."""
        return self.tenants.get(tenant.name) is tenant


def _set_held(peer: _Peer, held: dict[Tenant, Amount]) -> None:
    now = monotonic()
    for tenant, amount in held.items():
        tenant.change_held_by_peers(amount.minus(peer.held.pop(tenant, NOTHING)), now)
        if amount != NOTHING:
            peer.held[tenant] = amount
