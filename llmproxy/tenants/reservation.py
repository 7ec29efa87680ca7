"""One request's share of its key's limits, and what the client is told about them."""

import math
from collections import Counter

from llmproxy.config.schema import ClientKey, OverLimit
from llmproxy.protocol.errors import Refused
from llmproxy.tenants.limits import Limits
from llmproxy.tenants.tenant import MAX_CONCURRENT, NOTHING, Amount, Shortfall, Tenant

RATE_LIMIT_HEADERS = tuple(
    f"x-ratelimit-{fact}-{unit}"
    for unit in ("requests", "tokens")
    for fact in ("limit", "remaining", "reset")
)
_PLACE_ONLY = Amount(running=1)

OverLimitCounts = Counter[tuple[str, str, str]]  # by key, limit and action


class Reservation:
    def __init__(self, limits: Limits, tenant: Tenant, key: ClientKey, over_limit: OverLimitCounts) -> None:
        self.is_demoted = False
        self._limits = limits
        self._tenant = tenant
        self._key = key
        self._over_limit = over_limit
        self._held = NOTHING
        self._can_never_fit = False

    def has_room_for(self, tokens: int) -> bool:
        return not self._tenant.shortfall(
            Amount(1, 1, tokens), self._key.max_concurrent, self._limits.clock()
        )

    async def take_place(self) -> None:
        """Counts a request towards `max_concurrent` only."""
        if shortfall := await self._reserve(_PLACE_ONLY):
            raise too_many_at_once(shortfall.limit)

    async def take(self, tokens: int, guessed_tokens: int) -> None:
        """`tokens` follow from the request itself. A guess on top of them never makes it too large."""
        buckets = [bucket for bucket in self._tenant.buckets.values() if bucket.budget.unit == "tokens"]
        smallest = min(buckets, key=lambda bucket: bucket.limit, default=None)
        wanted = min(tokens + guessed_tokens, smallest.limit if smallest else 0)
        shortfall: Shortfall | None
        if smallest and tokens > smallest.limit:
            shortfall = Shortfall(smallest.budget.name, smallest.limit, math.inf)
        elif not (shortfall := await self._reserve(Amount(1, 1, wanted))):
            return
        if shortfall.name == MAX_CONCURRENT:
            raise too_many_at_once(shortfall.limit)
        self._over_limit[self._key.name, shortfall.name, self._key.over_limit] += 1
        if self._key.over_limit is OverLimit.REJECT:
            self._can_never_fit = math.isinf(shortfall.wait)
            raise _too_large(shortfall, tokens) if self._can_never_fit else _used_up(shortfall)
        await self.take_place()
        self.is_demoted = True

    def leave_place(self) -> None:
        """Keeps the budgets reserved, but no longer counts towards `max_concurrent`."""
        if self._held.running:
            self._limits.settle(self._tenant, _PLACE_ONLY, NOTHING)
            self._held = self._held.minus(_PLACE_ONLY)

    def settle(self, requests: int, tokens: int) -> None:
        if self._held != NOTHING:
            self._limits.settle(self._tenant, self._held, Amount(0, requests, tokens))
            self._held = NOTHING

    def header_lines(self) -> str:
        """Of two budgets of tokens, they describe the one with less left."""
        self._tenant.refill(self._limits.clock())
        buckets = sorted(self._tenant.buckets.values(), key=lambda bucket: -bucket.remaining)
        # The SDKs retry any 429 unless they are told not to.
        lines = "x-should-retry: false\r\n" if self._can_never_fit else ""
        for unit, bucket in {bucket.budget.unit: bucket for bucket in buckets}.items():
            lines += (
                f"x-ratelimit-limit-{unit}: {bucket.limit}\r\n"
                f"x-ratelimit-remaining-{unit}: {max(int(bucket.remaining), 0)}\r\n"
                f"x-ratelimit-reset-{unit}: {go_duration(bucket.seconds_until(bucket.limit))}\r\n"
            )
        return lines

    async def _reserve(self, amount: Amount) -> Shortfall | None:
        shortfall = await self._limits.reserve(self._tenant, amount, self._key.max_concurrent)
        if not shortfall:
            self._held = amount
        return shortfall


def go_duration(seconds: float) -> str:
    """Writes a time as OpenAI does in these headers: `20ms`, `17s` or `1h6m0s`. It rounds up."""
    if 0 < seconds < 0.999:
        return f"{math.ceil(seconds * 1000)}ms"
    minutes, rest = divmod(math.ceil(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60}m{rest}s"
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"


def too_many_at_once(limit: int) -> Refused:
    message = f"This key may have {limit} requests at once (max_concurrent)."
    return Refused(429, "too_many_concurrent_requests", message, retry_after=1)


def _used_up(shortfall: Shortfall) -> Refused:
    wait = math.ceil(shortfall.wait)
    message = (
        f"This key has too little left of its {shortfall.name} ({shortfall.limit}). "
        f"Try again in {go_duration(wait)}."
    )
    return Refused(429, "rate_limit_exceeded", message, retry_after=wait)


def _too_large(shortfall: Shortfall, tokens: int) -> Refused:
    message = (
        f"This request is too large and can never fit: it may take about {tokens} tokens, and this key's "
        f"{shortfall.name} is {shortfall.limit}. Shorten the prompt, or lower the limit on its output tokens."
    )
    return Refused(429, "request_exceeds_budget", message)
