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
_TARGET_USE = 0.5
_MEAN_OVER = 10.0  # Seconds.
_REVISE_EVERY = 0.25  # It looks at the whole pool, which a large one cannot afford at each scrape.
_PATIENCE = 2.0  # For each time this long that the foreground queues, it gets one more engine.
_KEPT_FOR = 30.0  # An engine is given back when the foreground has not needed it for this long.
# On an engine that it must share, background work gets this part of the time for prefill that is left,
# and this part of the KV cache.
_SHARED_TIME = 0.25
_SHARED_KV = 0.125


class Background:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._kept_clear: frozenset[Endpoint] = frozenset()
        self._needed_at: list[float] = []  # When the foreground last needed one engine, two, and so on.
        self._prefill_use = 0.0  # How many engines the foreground's prompts keep busy.
        self._kv_use: WeakKeyDictionary[Endpoint, float] = WeakKeyDictionary()
        # For a shared engine, when it last got background work, and the seconds of prefill that it was.
        self._last_shared: WeakKeyDictionary[Endpoint, tuple[float, float]] = WeakKeyDictionary()
        self._revised_at = self._content_at = 0.0
        self._model = ""  # The foreground asked for this one last.

    def narrow(self, request: Request, candidates: Sequence[Endpoint], now: float) -> Sequence[Endpoint]:
        """Gives the candidates that are for the request's kind. Only background work may be left none."""
        if not request.is_background:
            if not self._pool.background:
                return candidates
            calm = [each for each in candidates if each in self._kept_clear or not self._runs_a_job(each)]
            return calm if any(not each.saturated for each in calm) else candidates
        if others := [each for each in candidates if each not in self._kept_clear]:
            return others
        if self._is_foreground_held:
            return ()
        return [each for each in candidates if self._may_share(each, now)]

    def record_lease(self, lease: Lease, now: float) -> None:
        seconds = (lease.prompt_tokens - lease.cached_tokens) * lease.engine.prefill.pace.seconds_per_token
        if lease.criticality is not Criticality.BACKGROUND:
            self._prefill_use += seconds / _MEAN_OVER if self._pool.background else 0.0
        elif lease.engine in self._kept_clear:
            self._last_shared[lease.engine] = now, seconds

    def record_arrival(self, request: Request, now: float) -> None:
        if not request.is_background:
            self._needed_at[:1] = [now]
            self._model = request.model
        if self._needed_at and not self._kept_clear and (request.is_background or self._pool.background):
            self._choose_engines()

    def record_scrape(self, endpoint: Endpoint, now: float) -> None:
        if endpoint.ranks:
            return  # Each of them is recorded too.
        if not self._pool.background:
            # All that the engine has computed was the foreground's, so no request needs to be counted.
            computed = endpoint.new_queries - endpoint.new_hits
            self._prefill_use += computed * endpoint.prefill.pace.seconds_per_token / _MEAN_OVER
        tokens = sum(
            each.prompt_tokens for each in endpoint.leases if each.criticality is not Criticality.BACKGROUND
        )
        if tokens:
            self._kv_use[endpoint] = tokens / endpoint.kv_tokens
        else:
            self._kv_use.pop(endpoint, None)
        if now - self._revised_at >= _REVISE_EVERY:
            self._revise(now)

    @property
    def _is_foreground_held(self) -> bool:
        return bool(self._pool.held["cache"] or self._pool.held["fairness"])

    def _revise(self, now: float) -> None:
        """Works out how many engines the foreground needs."""
        self._prefill_use *= math.exp((self._revised_at - now) / _MEAN_OVER)
        self._revised_at = now
        kv_use = sum(use for each, use in self._kv_use.items() if each.leases)
        needed = math.ceil((self._prefill_use + kv_use) / _TARGET_USE) if kv_use else 0
        # Other limits, such as the batch size, show as a queue instead.
        is_queueing = any(each.saturated and not _background_tokens(each) for each in self._kept_clear)
        if not (is_queueing or self._is_foreground_held):
            self._content_at = now
        elif now - self._content_at >= _PATIENCE:
            self._content_at = now
            needed = max(needed, len(self._needed_at) + 1)
        needed = min(needed, sum(len(each.engines) for each in self._pool.endpoints))
        self._needed_at[:needed] = [now] * needed
        while self._needed_at and now - self._needed_at[-1] > _KEPT_FOR:
            self._needed_at.pop()
        if self._pool.background:
            self._choose_engines()
        else:
            self._kept_clear = frozenset()

    def _choose_engines(self) -> None:
        """Replicas agree on the first ones by name."""
        ready = (each for each in self._pool.endpoints if each.state is State.READY and decodes(each))
        in_order = sorted(ready, key=lambda each: (not each.serves(self._model), each.name))
        engines = [engine for each in in_order for engine in each.engines]
        kept = engines[: len(self._needed_at)]
        # A request that cannot name a rank has the whole server as its candidate.
        self._kept_clear = frozenset((*kept, *(engine.server for engine in kept)))

    def _runs_a_job(self, endpoint: Endpoint) -> bool:
        """A few background requests are no reason for a conversation to leave its cache."""
        return bool(self._pool.held["background"]) or not _is_within_kv_share(endpoint)

    def _may_share(self, endpoint: Endpoint, now: float) -> bool:
        sent_at, seconds = self._last_shared.get(endpoint, (0.0, 0.0))
        time_left = 1 - self._prefill_use / max(len(self._needed_at), 1)
        is_due = (now - sent_at) * time_left * _SHARED_TIME >= seconds
        return is_due and _is_within_kv_share(endpoint)


def _is_within_kv_share(endpoint: Endpoint) -> bool:
    return _background_tokens(endpoint) < _SHARED_KV * endpoint.kv_tokens


def _background_tokens(endpoint: Endpoint) -> int:
    return sum(each.prompt_tokens for each in endpoint.leases if each.criticality is Criticality.BACKGROUND)
