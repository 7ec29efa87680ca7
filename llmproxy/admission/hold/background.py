"""Keeps background work away from the other requests, the foreground.

A place in the queue is not enough, because a reply shares each step with the prompts that its engine
computes. So while there is work of both kinds, the foreground gets engines of its own, as few as will do.
"""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.roles import decodes
from llmproxy.scheduling.request import Request

# The foreground should take about this much of each of its engines, in time for prefill plus KV cache.
_TARGET_USE = 0.4
_MEAN_OVER = 5.0  # Seconds.
_KEPT_FOR = 30.0  # An engine is given back when the foreground has not needed it for this long.
# On an engine that it must share, background work gets these parts of the time for prefill and the KV cache.
_SHARED_TIME = 0.2
_SHARED_KV = 0.125


class Background:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._kept_clear: frozenset[Endpoint] = frozenset()
        self._needed_at: list[float] = []  # When the foreground last needed one engine, two, and so on.
        self._prefill_use = 0.0  # How many engines the foreground's prompts keep busy.
        self._kv_use: WeakKeyDictionary[Endpoint, float] = WeakKeyDictionary()
        self._next_at: WeakKeyDictionary[Endpoint, float] = WeakKeyDictionary()  # For work on a shared one.
        self._revised_at = 0.0

    def narrow(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
        """Gives the candidates that are for the request's kind. Only background work may be left none."""
        if not request.is_background:
            clear = [each for each in candidates if each in self._kept_clear] if self._pool.background else ()
            return clear if any(not each.saturated for each in clear) else candidates
        if others := [each for each in candidates if each not in self._kept_clear]:
            return others
        if self._is_foreground_held:
            return ()
        return [each for each in candidates if self._may_share(each, now)]

    def record_lease(self, lease: Lease, now: float) -> None:
        seconds = (lease.prompt_tokens - lease.cached_tokens) * lease.engine.prefill.pace.seconds_per_token
        if lease.criticality is not Criticality.BACKGROUND:
            self._prefill_use += seconds / _MEAN_OVER
        elif lease.engine in self._kept_clear:
            self._next_at[lease.engine] = now + seconds / _SHARED_TIME

    def record_arrival(self, request: Request, now: float) -> None:
        if not request.is_background:
            self._needed_at[:1] = [now]
        if self._needed_at and not self._kept_clear and (request.is_background or self._pool.background):
            self._choose_engines()

    def record_scrape(self, endpoint: Endpoint, now: float) -> None:
        if endpoint.ranks:
            return  # Each of them is recorded too.
        self._prefill_use *= math.exp((self._revised_at - now) / _MEAN_OVER)
        self._revised_at = now
        tokens = sum(
            each.prompt_tokens for each in endpoint.leases if each.criticality is not Criticality.BACKGROUND
        )
        if tokens:
            self._kv_use[endpoint] = tokens / endpoint.kv_tokens
        else:
            self._kv_use.pop(endpoint, None)
        in_use = [use for each, use in self._kv_use.items() if each.leases]
        needed = math.ceil((self._prefill_use + sum(in_use)) / _TARGET_USE) if in_use else 0
        is_outgrown = endpoint in self._kept_clear and endpoint.saturated and not _background_tokens(endpoint)
        if is_outgrown or self._is_foreground_held:
            needed = max(needed, len(self._kept_clear) + 1)
        self._record_need(needed, now)
        # Most pools never have background work, and a large one should not pay for it at each scrape.
        self._kept_clear = frozenset()
        if self._pool.background:
            self._choose_engines()

    @property
    def _is_foreground_held(self) -> bool:
        return bool(self._pool.held["cache"] or self._pool.held["fairness"])

    def _record_need(self, needed: int, now: float) -> None:
        needed = min(needed, sum(len(each.engines) for each in self._pool.endpoints)) if needed else 0
        self._needed_at[:needed] = [now] * needed
        while self._needed_at and now - self._needed_at[-1] > _KEPT_FOR:
            self._needed_at.pop()

    def _choose_engines(self) -> None:
        """Replicas agree on the first ones by name."""
        ready = (each for each in self._pool.endpoints if each.state is State.READY and decodes(each))
        engines = [engine for each in sorted(ready, key=lambda each: each.name) for engine in each.engines]
        kept = engines[: len(self._needed_at)]
        # A request that cannot name a rank has the whole server as its candidate.
        self._kept_clear = frozenset((*kept, *(engine.server for engine in kept)))

    def _may_share(self, endpoint: Endpoint, now: float) -> bool:
        is_due = now >= self._next_at.get(endpoint, 0.0)
        return is_due and _background_tokens(endpoint) < _SHARED_KV * endpoint.kv_tokens


def _background_tokens(endpoint: Endpoint) -> int:
    return sum(each.prompt_tokens for each in endpoint.leases if each.criticality is Criticality.BACKGROUND)
