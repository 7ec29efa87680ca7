"""Settles the replicas' races for the last of a key's limit. It does no I/O.

Every replica keeps a copy of each tenant, and reports what it holds and charges. A stream gives the reports
to all replicas in one order, the sender included. That order settles a race: a claim is decided when its
report comes back, and yields to all that was reported before it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic

from llmproxy.cluster.wire import BudgetRows, HeldRow, LimitsReport
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.tenant import MAX_CONCURRENT, NOTHING, Amount, Shortfall, Tenant
from llmproxy.waiting import move_on_after


@dataclass(slots=True, eq=False)
class _Claim:
    """A request's bid for an amount, which is reported as held until it is decided."""

    tenant: Tenant
    amount: Amount
    max_concurrent: int | None
    report: int  # The number of the first report that includes it.
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    shortfall: Shortfall | None = None


class Claims:
    """The arbiter of a replica's `Limits`. After `timeout`, a request is decided by what is known here."""

    def __init__(self, limits: Limits, timeout: float, has_rivals: Callable[[], bool]) -> None:
        self.has_news = asyncio.Event()  # It is set until `take_report` is called.
        self._limits = limits
        self._timeout = timeout
        self._has_rivals = has_rivals
        self._holdings: dict[str, dict[Tenant, Amount]] = {}  # by replica
        self._report_arrived = asyncio.Event()
        self._claims: dict[_Claim, None] = {}  # These are undecided, the oldest first.
        self._claimed: dict[Tenant, Amount] = {}  # their sums
        self._news: defaultdict[Tenant, dict[str, float]] = defaultdict(dict)  # with unreported charges
        self._reports = 0

    # A request's side.

    def has_rivals(self) -> bool:
        return self._has_rivals()

    async def reserve(self, tenant: Tenant, amount: Amount, max_concurrent: int | None) -> Shortfall | None:
        async with move_on_after(self._timeout):
            return await self._reserve_in_order(tenant, amount, max_concurrent)
        return self._limits.reserve_now(tenant, amount, max_concurrent)

    def note_change(self, tenant: Tenant, charged: Mapping[str, float]) -> None:
        self.has_news.set()
        unreported = self._news[tenant]
        for name, charge in charged.items():
            unreported[name] = unreported.get(name, 0) + charge

    async def _reserve_in_order(
        self, tenant: Tenant, amount: Amount, max_concurrent: int | None
    ) -> Shortfall | None:
        while True:
            shortfall = self._shortfall_behind_claims(tenant, amount, max_concurrent)
            if shortfall is None:
                if await self._claim(tenant, amount, max_concurrent):
                    return None
            elif self._is_in_doubt(tenant, shortfall):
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
        self.note_change(tenant, {})
        return claim

    def _close_claim(self, claim: _Claim) -> None:
        del self._claims[claim]
        if (rest := self._claimed.pop(claim.tenant).minus(claim.amount)) != NOTHING:
            self._claimed[claim.tenant] = rest
        self.note_change(claim.tenant, {})

    def _withdraw(self, claim: _Claim) -> None:
        if not claim.decided.is_set():
            self._close_claim(claim)
        elif not claim.shortfall:
            self._limits.settle(claim.tenant, claim.amount, NOTHING)

    # The stream's side.

    def take_report(self, at: int, *, whole: bool, leaving: bool = False) -> LimitsReport:
        """Gives the news since the last report. If a report is lost, the next whole one makes up for it."""
        now, news = monotonic(), self._news
        self._news = defaultdict(dict)
        self.has_news.clear()
        self._reports += 1
        keys: dict[str, tuple[HeldRow, BudgetRows]] = {}
        for tenant in self._limits.tenants.values() if whole else filter(self._is_current, news):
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
        return LimitsReport.model_construct(
            v=1, at=at, number=self._reports, whole=whole, leaving=leaving, keys=keys
        )

    def own_report_came_back(self, number: int) -> None:
        """Decides the claims of that report. Call it before any later report is applied."""
        for claim in [claim for claim in self._claims if claim.report <= number]:
            self._close_claim(claim)
            claim.shortfall = self._limits.reserve_now(claim.tenant, claim.amount, claim.max_concurrent)
            claim.decided.set()
        self._wake_waiters()

    def apply_holdings(self, replica: str, report: LimitsReport) -> None:
        """Takes in what another replica holds. Apply the report's budgets first."""
        tenants = self._limits.tenants
        held = {tenants[name]: Amount(*row) for name, (row, _) in report.keys.items() if name in tenants}
        self._set_holdings(replica, held, whole=report.whole)

    def release_all(self, replica: str) -> None:
        """Gives back what a replica held when it left."""
        self._set_holdings(replica, {}, whole=True)
        del self._holdings[replica]

    def apply_budgets(self, key_name: str, rows: BudgetRows, sent_at: float, *, is_history: bool) -> None:
        """Takes in what a key owes. Charges from before we began to read are part of that already."""
        if not (tenant := self._limits.tenants.get(key_name)):
            return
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

    def _set_holdings(self, replica: str, held: dict[Tenant, Amount], *, whole: bool) -> None:
        holdings = self._holdings.setdefault(replica, {})
        now = monotonic()
        for tenant, amount in (dict.fromkeys(holdings, NOTHING) | held if whole else held).items():
            tenant.change_held_by_peers(amount.minus(holdings.pop(tenant, NOTHING)), now)
            if amount != NOTHING:
                holdings[tenant] = amount
        self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._report_arrived.set()
        self._report_arrived.clear()

    def _is_current(self, tenant: Tenant) -> bool:
        """A request may outlast its key."""
        return self._limits.tenants.get(tenant.name) is tenant
