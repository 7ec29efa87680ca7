"""Holding for the cache: when conversations evict each other, only as many run as the caches can keep."""

import math
from collections.abc import Sequence

from llmproxy.admission.hold.homes import HomeLines, cache_home
from llmproxy.admission.hold.thrashing import LONGEST_PAUSE, ThrashDetector
from llmproxy.admission.hold.verdict import Reason, Verdict
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.scheduling.request import Request

_WARM = 0.75  # The share of its prompt that a request must have cached to go home without waiting.
# These are shares of a cache. The gap between them is room for admitted conversations to grow.
_STAY_UP_TO = 1.0
_ENTER_UP_TO = 0.9
_MOVE_UP_TO = 0.5  # A conversation gives up a history that is still cached only for a cache this empty.
_SHORT = 1 / 8  # Of the typical prompt.
_CROWDED = 0.75
_CROWDED_FOR = 10.0
_RENEW_EVERY = 2.0
# Each wait that is cut short costs a whole prefill. Together those may take this share of the fleet's time.
_SWAP_SHARE = 0.1
# A client that hears nothing often gives up after a minute. Heartbeats keep a stream's for five.
_USUAL_WAIT = 55.0
_LONGEST_WAIT = 240.0


class CacheTurns:
    def __init__(self, pool: Pool, home_lines: HomeLines) -> None:
        self._pool = pool
        self._home_lines = home_lines
        self._detector = ThrashDetector()
        self._crowded_at = -math.inf
        self._waiting: set[Request] = set()
        self._waiting_tokens = 0

    @property
    def longest_short(self) -> float:
        """A prompt of up to this many tokens is short beside the others."""
        return _SHORT * self._detector.typical_prompt

    def patience(self, request: Request) -> float:
        """For how long a request may wait for room in a cache, before it takes that of others."""
        if not request.stream:
            return _USUAL_WAIT
        engines = sum(len(endpoint.engines) for endpoint in self._pool.serving(request.model))
        to_swap_all = self._waiting_tokens * self._pool.pace.seconds_per_token / max(engines, 1)
        return min(max(to_swap_all / _SWAP_SHARE, _USUAL_WAIT), _LONGEST_WAIT)

    def applies_to(self, request: Request, candidates: Sequence[Endpoint]) -> bool:
        return (
            self._detector.is_thrashing
            and not (request.is_underway or request.skips_cache_line)
            and all(endpoint.metrics for endpoint in candidates)
            and _takes_cache(request, candidates)
        )

    def is_light(
        self, request: Request, candidates: Sequence[Endpoint], queued: int, other_users: int
    ) -> bool:
        """Whether its key, with `queued` tokens waiting, asks for too little to be what crowds the caches."""
        cache_tokens = sum(each.cache_tokens for each in candidates)
        share = cache_tokens * request.weight / (request.weight + other_users)
        leases = (lease for endpoint in candidates for lease in endpoint.leases)
        running = sum(lease.prompt_tokens for lease in leases if lease.key_name == request.key_name)
        # As much again may belong to its conversations that are between turns.
        return 2 * (running + queued + request.prompt_tokens) <= share

    def decide(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        cache = self._pool.cache
        tokens = request.prompt_tokens
        if tokens - cache.history(candidates, request.blocks).shared <= self.longest_short:
            return Verdict(candidates)
        if not request.is_parked:
            expected = cache.warmth(candidates, request.blocks).expected
            # A turn that adds a long tool result is still at home where most of the turn before is cached.
            enough = _WARM * min(tokens, max(*expected, tokens / 2))
            warm = [endpoint for endpoint, has in zip(candidates, expected, strict=True) if has >= enough]
            if homes := self._that_fit(request, warm, _STAY_UP_TO, now):
                return Verdict(homes)
        if home := cache_home(request, candidates):
            at_home = self.with_room(request, [home], now)
            allowed = at_home or self._that_fit(request, candidates, _MOVE_UP_TO, now)
            return Verdict(allowed, Reason.CACHE, home)
        return Verdict(self.with_room(request, candidates, now), Reason.CACHE)

    def with_room(self, request: Request, endpoints: Sequence[Endpoint], now: float) -> list[Endpoint]:
        return self._that_fit(request, endpoints, _ENTER_UP_TO, now)

    def record_scrape(self, endpoint: Endpoint, now: float) -> None:
        assert endpoint.metrics is not None
        pool, detector = self._pool, self._detector
        detector.age(now)
        if endpoint.counts_hits and endpoint.cache_tokens:
            if not endpoint.ranks:  # Otherwise each of them is recorded too.
                detector.record_counters(endpoint.new_queries, endpoint.new_hits)
            if pool.cache.working_set(endpoint, now - LONGEST_PAUSE) > _CROWDED * endpoint.cache_tokens:
                self._crowded_at = now
                detector.record_queue(endpoint.metrics.waiting > 0 or endpoint.full)
        pool.cache.is_crowded = now - self._crowded_at < _CROWDED_FOR
        detector.revise(pool.cache.is_crowded and self._knows_a_cache_size(), now)
        pool.is_short_of_cache = detector.is_thrashing
        if detector.is_thrashing or (pool.has_line and pool.cache.is_crowded):
            # An engine evicts nothing that runs, and those who wait must know where their prompts still are.
            for lease in endpoint.leases:
                lease.renew(now - min(detector.window / 2, _RENEW_EVERY), now)

    def record_arrival(self, request: Request, candidates: Sequence[Endpoint], now: float) -> None:
        if candidates and _takes_cache(request, candidates):
            history = self._pool.cache.history(candidates, request.blocks)
            self._detector.record_arrival(request.prompt_tokens, history, now)

    def record_hold(self, request: Request, candidates: Sequence[Endpoint]) -> None:
        if request not in self._waiting and not request.is_background:  # That forces no swap.
            self._waiting.add(request)
            self._waiting_tokens += request.prompt_tokens
        if not request.is_parked:
            # One conversation that steps aside makes room for the others, which need not wait too.
            request.is_parked = True
            for endpoint in candidates:
                self._pool.cache.park(endpoint, request.blocks)

    def record_end_of_hold(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            self._waiting_tokens -= request.prompt_tokens

    def _knows_a_cache_size(self) -> bool:
        """Until then nobody is held, since that would hide the hits from which the size is learned."""
        engines = (engine for endpoint in self._pool.endpoints for engine in endpoint.engines)
        return any(engine.metrics and not engine.capacity.is_lower_bound for engine in engines)

    def _that_fit(
        self, request: Request, endpoints: Sequence[Endpoint], share: float, now: float
    ) -> list[Endpoint]:
        return [endpoint for endpoint in endpoints if self._fits(request, endpoint, share, now)]

    def _fits(self, request: Request, endpoint: Endpoint, share: float, now: float) -> bool:
        """Whether the endpoint's working set, with this request, stays within that share of its cache."""
        if not (endpoint.load and endpoint.cache_tokens):
            return True
        cache = self._pool.cache
        # A conversation that only waits for its turn still needs its cache, so its pause has ended.
        since = now - self._home_lines.longest_wait(endpoint, now) - self._detector.window
        room = share * endpoint.cache_tokens - cache.working_set(endpoint, since)
        if room < 0:
            return False  # Most endpoints end here, which saves a search of each for the prompt.
        return request.prompt_tokens - cache.in_working_set(endpoint, request.blocks, since) <= room


def _takes_cache(request: Request, candidates: Sequence[Endpoint]) -> bool:
    """A prompt that no engine can take is about to be refused, so it needs no room.

    Held, it would block its line until an endpoint fell idle. Counted, it would make all others look short.
    Any other prompt is done with at the first candidate, so the size of the pool does not matter.
    """
    return bool(request.blocks) and any(
        request.prompt_tokens <= _longest_prompt(endpoint, request.model) for endpoint in candidates
    )


def _longest_prompt(endpoint: Endpoint, model: str) -> int:
    listed = endpoint.models.get(model) if endpoint.models else None
    return (listed and listed.max_tokens) or endpoint.kv_tokens
