"""Says whether a request goes now, and to which endpoints it may.

There are two reasons to wait. For the *cache*: the conversations outgrow the caches, so only as many are
admitted as the caches can keep. For *fairness*: every engine has a standing queue, so the rest waits in
ours, where keys take turns.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple
from weakref import WeakKeyDictionary

from llmproxy.admission.hold.home_lines import HomeLines
from llmproxy.admission.hold.level import Level
from llmproxy.admission.hold.thrashing import LONGEST_PAUSE, ThrashDetector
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
_LINE_LASTS = 1.0
# After this long in line for its home, a conversation does better on an endpoint that has no queue.
_WAIT_FOR_HOME = 2.0
# A move computes its cached tokens again, which delays others too. So it also waits this many times as long.
_MOVE_CHARGE = 4
_MAX_MODELS = 1024


class Reason(StrEnum):
    """The values are metric labels."""

    CACHE = "cache"
    FAIRNESS = "fairness"


class Verdict(NamedTuple):
    allowed: Sequence[Endpoint]  # Empty when the request must wait.
    reason: Reason | None = None  # What it waits for, or what it takes a turn at.
    home: Endpoint | None = None  # The one endpoint that it waits for, if no other would do.
    is_short: bool = False  # Short requests have a line of their own.

    @property
    def lacks_only_room(self) -> bool:
        """Nothing holds the request, but every candidate is at `max_in_flight`."""
        return not (self.allowed or self.reason)


class HoldPolicy:
    type_name = "hold"  # It has this name among the filters of an explained decision.

    def __init__(self, pool: Pool) -> None:
        self.is_engaged = False  # Until it is, there is no need to ask.
        self._pool = pool
        self._detector = ThrashDetector()
        self._levels: WeakKeyDictionary[Endpoint, Level] = WeakKeyDictionary()
        self._crowded_at = self._limited_at = -math.inf
        self._line_at: dict[str, float] = {}  # When a request for each model last waited for fairness.
        self._home_lines = HomeLines()

    def __str__(self) -> str:
        return "keeps endpoints with room in their cache and their queue"

    @property
    def is_watching(self) -> bool:
        """Whether the fleet is so full that arrivals are worth a look."""
        return self.is_engaged or self._pool.cache.is_crowded

    def record_scrape(self, endpoint: Endpoint, now: float) -> None:
        assert endpoint.metrics is not None
        level = self._level(endpoint)
        level.record_scrape(endpoint, endpoint.metrics.waiting, now)
        if level.limit is not None:
            self._limited_at = now
        self._detector.age(now)
        if endpoint.counts_hits and endpoint.cache_tokens:
            if not endpoint.ranks:  # Otherwise each of them is recorded too.
                self._detector.record_counters(endpoint.new_queries, endpoint.new_hits)
            if self._pool.cache.working_set(endpoint, now - LONGEST_PAUSE) > _CROWDED * endpoint.cache_tokens:
                self._crowded_at = now
        self._pool.cache.is_crowded = now - self._crowded_at < _CROWDED_FOR
        self._detector.revise(self._pool.cache.is_crowded and self._knows_a_cache_size(), now)
        self._pool.is_short_of_cache = self._detector.is_thrashing
        self.is_engaged = self._detector.is_thrashing or now - self._limited_at < _CROWDED_FOR
        if self._detector.is_thrashing:
            for lease in endpoint.leases:
                lease.renew(now - self._detector.window / 2, now)

    def record_arrival(self, request: Request, candidates: Sequence[Endpoint], now: float) -> None:
        if candidates and _takes_cache(request, candidates):
            history = self._pool.cache.history(candidates, request.blocks)
            self._detector.record_arrival(request.prompt_tokens, history, now)

    def decide(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        """Never allows an endpoint that is at `max_in_flight`."""
        verdict = self._decide(request, candidates, now)
        if self._pool.max_in_flight is None or not verdict.allowed:
            return verdict
        allowed = [endpoint for endpoint in verdict.allowed if not endpoint.full]
        if allowed or verdict.reason or len(verdict.allowed) == len(candidates):
            return verdict._replace(allowed=allowed)
        # Its cache is on full endpoints. Waiting for any free place would send it where it has none.
        return Verdict((), Reason.FAIRNESS, verdict.allowed[0] if len(verdict.allowed) == 1 else None)

    def _decide(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        if not all(endpoint.metrics for endpoint in candidates):
            return Verdict(candidates)  # Without fresh gauges, waiting would be a guess.
        is_short_of_cache = (
            self._detector.is_thrashing and not request.is_underway and _takes_cache(request, candidates)
        )
        verdict = self._for_the_cache(request, candidates, now) if is_short_of_cache else Verdict(candidates)
        if not (verdict.allowed and self._is_backlogged(request, candidates, now)):
            return verdict
        fair = self._for_fairness(request, verdict.allowed, now)
        if fair.home and not fair.allowed:
            spare = self._spare(request, candidates, fair.home, now)
            if is_short_of_cache:
                spare = self._that_fit(request, spare, _ENTER_UP_TO, now)
            fair = fair._replace(allowed=spare)
        return verdict._replace(allowed=fair.allowed) if fair.allowed else fair

    def record_hold(
        self, request: Request, candidates: Sequence[Endpoint], verdict: Verdict, now: float
    ) -> None:
        # One that waits for the cache has left the working set, so it must not keep others in it.
        self._home_lines.place(request, verdict.home if verdict.reason is Reason.FAIRNESS else None, now)
        if verdict.home:
            self._level(verdict.home).record_waiter(now)
        if verdict.reason is Reason.FAIRNESS:
            if len(self._line_at) >= _MAX_MODELS:
                self._line_at.clear()
            self._line_at[request.model] = now
        elif not request.is_parked:
            # One conversation that steps aside makes room for the others, which need not wait too.
            request.is_parked = True
            for endpoint in candidates:
                self._pool.cache.park(endpoint, request.blocks)

    def record_end_of_hold(self, request: Request) -> None:
        self._home_lines.remove(request)

    # Holding for the cache.

    def _knows_a_cache_size(self) -> bool:
        """Until then nobody is held, since that would hide the hits from which the size is learned."""
        engines = (engine for endpoint in self._pool.endpoints for engine in endpoint.engines)
        return any(engine.metrics and not engine.capacity.is_lower_bound for engine in engines)

    def _for_the_cache(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        cache = self._pool.cache
        tokens = request.prompt_tokens
        own_tokens = tokens - cache.history(candidates, request.blocks).shared
        if own_tokens <= _SHORT * self._detector.typical_prompt:
            return Verdict(candidates)
        if not request.is_parked:
            expected = cache.warmth(candidates, request.blocks).expected
            # A turn that adds a long tool result is still at home where most of the turn before is cached.
            enough = _WARM * min(tokens, max(*expected, tokens / 2))
            warm = [endpoint for endpoint, has in zip(candidates, expected, strict=True) if has >= enough]
            if homes := self._that_fit(request, warm, _STAY_UP_TO, now):
                return Verdict(homes)
        if home := self._cache_home(request, candidates):
            at_home = self._that_fit(request, [home], _ENTER_UP_TO, now)
            allowed = at_home or self._that_fit(request, candidates, _MOVE_UP_TO, now)
            return Verdict(allowed, Reason.CACHE, home)
        return Verdict(self._that_fit(request, candidates, _ENTER_UP_TO, now), Reason.CACHE)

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

    # Holding for fairness.

    def _is_backlogged(self, request: Request, candidates: Sequence[Endpoint], now: float) -> bool:
        if any(endpoint.outside > endpoint.load / 2 for endpoint in candidates):
            return False
        # While there is a line, one endpoint that has room must not let all of it loose.
        has_line = now - self._line_at.get(request.model, -math.inf) < _LINE_LASTS
        return has_line or all(self._level(endpoint).limit is not None for endpoint in candidates)

    def _for_fairness(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Verdict:
        homes = self._homes(request, candidates)
        with_room = [endpoint for endpoint in homes if self._level(endpoint).has_room(endpoint, now)]
        longest_short = _SHORT * self._detector.typical_prompt
        is_short = request.prompt_tokens * request.sequences <= longest_short
        if is_short and not with_room:
            with_room = [each for each in homes if self._level(each).has_room_for_short(each, longest_short)]
        return Verdict(with_room, Reason.FAIRNESS, homes[0] if len(homes) == 1 else None, is_short)

    def _spare(
        self, request: Request, candidates: Sequence[Endpoint], home: Endpoint, now: float
    ) -> Sequence[Endpoint]:
        """Where a conversation may move while its home is full. Otherwise a new endpoint would stay empty."""
        idle = [endpoint for endpoint in candidates if not endpoint.load]
        (cached,) = self._pool.cache.warmth([home], request.blocks).expected
        patience = _WAIT_FOR_HOME + _MOVE_CHARGE * cached * home.prefill.pace.seconds_per_token
        if self._home_lines.longest_wait(home, now) < patience:
            return idle
        quiet = [endpoint for endpoint in candidates if self._level(endpoint).is_quiet(now)]
        return [endpoint for endpoint in quiet if self._level(endpoint).has_room(endpoint, now)] or idle

    def _homes(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if home := self._cache_home(request, candidates):
            return [home]
        return [endpoint for endpoint in candidates if request.is_home(endpoint)] or candidates

    # For both reasons.

    def _cache_home(self, request: Request, candidates: Sequence[Endpoint]) -> Endpoint | None:
        """A place that frees up elsewhere is not worth the loss of a conversation's cache."""
        expected = self._pool.cache.warmth(candidates, request.blocks).expected
        most = max(expected)
        half = request.prompt_tokens / 2
        if most > half and self._pool.cache.history(candidates, request.blocks).own > half:
            return candidates[expected.index(most)]
        return None

    def _level(self, endpoint: Endpoint) -> Level:
        if (level := self._levels.get(endpoint)) is None:
            level = self._levels[endpoint] = Level()
        return level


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
