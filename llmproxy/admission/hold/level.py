"""Finds the load at which an engine is just full, from its gauge of waiting requests.

An engine's own queue is first come, first served. Kept short, it leaves the order to ours.
"""

import math

from llmproxy.fleet.endpoint import Endpoint

# A burst or one long prompt makes a queue too. Only one that stands this long shows an overload.
_STANDING = 2.0
_TARGET_WAIT = 0.15  # The engine's queue should hold about this much time's worth of requests.
_UNUSED = 5.0  # A limit that the load has not reached for this long is lifted.
_FIRST_STEP = 0.02
_SLOW_START = 8
# If others send more than this share of the load, holding would only hand them our place.
_OUTSIDE_SHARE = 0.25
# A replica may always have this share of the limit, since its peers refill their own places first.
_OWN_SHARE = 0.125
# Short requests may have this share on top of the limit. Unbounded, a flood of them would starve the rest.
_SHORT_SHARE = 0.125
_QUIET = 5.0


class Level:
    def __init__(self) -> None:
        self.limit: float | None = None
        self._queued_since = math.inf
        self._queued_at = -math.inf
        self._reached_at = 0.0
        self._step = 0.0
        self._rate = 0.0  # Of requests that end, each second.
        self._finished = 0
        self._scraped_at = 0.0

    def has_room(self, endpoint: Endpoint, now: float) -> bool:
        """Asked only while others are full. So an endpoint with no limit yet starts with a cautious one."""
        if self.limit is None:
            self.limit = endpoint.load + max(_SLOW_START, endpoint.load / 2)
            self._step = self.limit / 2
            self._reached_at = now
        if endpoint.load + 1 >= self.limit:
            self._reached_at = now
        return endpoint.load < self.limit or endpoint.sequences < self.limit * _OWN_SHARE

    def has_room_for_short(self, endpoint: Endpoint, longest_short: float) -> bool:
        """Asked after `has_room` has said no. `longest_short` is in prompt tokens."""
        assert self.limit is not None
        running = sum(lease.prompt_tokens <= longest_short for lease in endpoint.leases)
        return running < max(self.limit * _SHORT_SHARE, 2)

    def is_quiet(self, now: float) -> bool:
        """Whether nobody has waited for the engine of late, in its queue or in ours."""
        return now - self._queued_at > _QUIET

    def record_waiter(self, now: float) -> None:
        self._queued_at = now

    def record_scrape(self, endpoint: Endpoint, waiting: int, now: float) -> None:
        was_reached = self._reached_at >= self._scraped_at
        self._measure_rate(endpoint, now)
        excess = waiting - max(self._rate * _TARGET_WAIT, 1)
        self._queued_since = min(self._queued_since, now) if excess > 0 else math.inf
        if excess > 0:
            self._queued_at = now
        if endpoint.outside > endpoint.load * _OUTSIDE_SHARE:
            self.limit = None
        elif excess > 0 and (self.limit is not None or now - self._queued_since >= _STANDING):
            self.limit = max(endpoint.load - excess, 1)
            self._step = 0.0
            self._reached_at = now
        elif self.limit is not None and now - self._reached_at > _UNUSED:
            self.limit = None
        elif self.limit is not None and was_reached and not waiting:
            # The steps grow while the queue stays empty, so a limit that is far too low does not last.
            self._step = min(max(self._step * 1.5, self.limit * _FIRST_STEP, 1), self.limit)
            self.limit += self._step

    def _measure_rate(self, endpoint: Endpoint, now: float) -> None:
        if now > self._scraped_at:
            of_all_replicas = endpoint.load / endpoint.sequences if endpoint.sequences else 1
            rate = (endpoint.finished - self._finished) / (now - self._scraped_at) * of_all_replicas
            self._rate += (rate - self._rate) / 4
        self._finished = endpoint.finished
        self._scraped_at = now
