"""Says whether a request goes now, and to which endpoints it may. It has no I/O and no clock.

Three questions narrow the candidates in turn, and the request waits at the first that leaves none:

1. Which engines are for its kind of work, background or foreground? (`background`)
2. If conversations evict each other, which caches have room for it? (`cache_turns`)
3. If every engine is full and there are others to be fair to, which engines have a place? (`fairness`)
"""

import math
from collections.abc import Sequence

from llmproxy.admission.hold.background import Background
from llmproxy.admission.hold.cache_turns import CacheTurns
from llmproxy.admission.hold.fairness import Fairness
from llmproxy.admission.hold.homes import HomeLines
from llmproxy.admission.hold.level import is_flooded
from llmproxy.admission.hold.users import Users
from llmproxy.admission.hold.verdict import Reason, Verdict
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool
from llmproxy.scheduling.request import Request

_ENGAGED_FOR = 10.0


class HoldPolicy:
    type_name = "hold"  # It has this name among the filters of an explained decision.

    def __init__(self, pool: Pool) -> None:
        self.is_engaged = False  # Until it is, there is no need to ask.
        self.is_watching = False  # The fleet is so full that arrivals are worth a look.
        self.users = Users()
        self._pool = pool
        self._home_lines = HomeLines()
        self._background = Background(pool)
        self._cache = CacheTurns(pool, self._home_lines)
        self._fairness = Fairness(self._home_lines)
        self._needed_at = -math.inf

    def __str__(self) -> str:
        return "keeps endpoints with room in their cache and their queue"

    # Questions.

    def decide(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        """Never allows an endpoint that is at `max_in_flight`."""
        verdict = self._decide(request, candidates, now)
        if self._pool.max_in_flight is None or not verdict.allowed:
            return verdict
        allowed = [endpoint for endpoint in verdict.allowed if not endpoint.full]
        takes_any_place = len(verdict.allowed) == len(candidates) and not request.is_background
        if allowed or verdict.reason or takes_any_place:
            return verdict._replace(allowed=allowed)
        # Its cache is on full endpoints. Waiting for any free place would send it where it has none.
        return Verdict((), Reason.FAIRNESS, verdict.allowed[0] if len(verdict.allowed) == 1 else None)

    def patience_for_cache(self, request: Request) -> float:
        return self._cache.patience(request)

    def _decide(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        if not any(each.metrics or self._fairness.level(each).is_recent(now) for each in candidates):
            return Verdict(candidates)  # Without any gauge, waiting would be a guess.
        if not (candidates := self._background.narrow(request, candidates, now)):
            return Verdict((), Reason.BACKGROUND)
        if request.is_critical:
            return Verdict(candidates)
        is_short_of_cache = self._cache.applies_to(request, candidates)
        verdict = self._cache.decide(request, candidates, now) if is_short_of_cache else Verdict(candidates)
        if not (verdict.allowed and self._takes_turns(request, candidates, now)):
            return verdict
        fair = self._fairness.decide(request, verdict.allowed, self._cache.longest_short, now)
        if fair.home and not fair.allowed:
            spare = self._fairness.spare(request, candidates, fair.home, now)
            fair = fair._replace(
                allowed=self._cache.with_room(request, spare, now) if is_short_of_cache else spare
            )
        return verdict._replace(allowed=fair.allowed) if fair.allowed else fair

    def _takes_turns(self, request: Request, candidates: Sequence[Endpoint], now: float) -> bool:
        """Background work never queues in an engine. Other work may, unless someone could be behind it."""
        if request.is_background:
            return True
        has_rivals = request.has_rivals or self.users.besides(request) > 0
        return has_rivals and self._fairness.is_overloaded(request, candidates, now)

    # News.

    def record_scrape(self, endpoint: Endpoint, now: float) -> None:
        assert endpoint.metrics is not None
        # A long request uses the pool for as long as it runs.
        for key_name, criticality in {(lease.key_name, lease.criticality) for lease in endpoint.leases}:
            self.users.record(key_name, criticality, now)
        self.users.age(now)
        self._background.record_scrape(endpoint, now)
        self._cache.record_scrape(endpoint, now)
        level = self._fairness.level(endpoint)
        level.record_scrape(endpoint, endpoint.metrics.waiting, now)
        if level.is_overloaded(endpoint, now) or self._pool.background or any(self._pool.held.values()):
            self._needed_at = now
        self.is_engaged = self._pool.is_short_of_cache or now - self._needed_at < _ENGAGED_FOR
        self.is_watching = self.is_engaged or self._pool.cache.is_crowded

    def record_arrival(
        self, request: Request, candidates: Sequence[Endpoint], keys_queued_tokens: int, now: float
    ) -> None:
        self.users.record(request.key_name, request.criticality, now)
        self._background.record_arrival(request, now)
        self._cache.record_arrival(request, candidates, now)
        if request.is_background:
            self._engage(now)
        elif self._pool.is_short_of_cache and (others := self.users.besides(request)):
            request.skips_cache_line = self._cache.is_light(request, candidates, keys_queued_tokens, others)

    def record_lease(self, lease: Lease, now: float) -> None:
        if self.is_engaged:
            self._background.record_lease(lease, now)
        elif is_flooded(lease.engine, now):
            self._engage(now)  # By the next scrape, all of a burst would be in the engines.

    def record_hold(
        self, request: Request, candidates: Sequence[Endpoint], verdict: Verdict, now: float
    ) -> None:
        self._fairness.record_hold(request, verdict, now)
        if verdict.reason is Reason.CACHE:
            self._cache.record_hold(request, candidates)

    def record_end_of_hold(self, request: Request) -> None:
        self._home_lines.remove(request)
        self._cache.record_end_of_hold(request)

    def _engage(self, now: float) -> None:
        self._needed_at = now
        self.is_engaged = self.is_watching = True
