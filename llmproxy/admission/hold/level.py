"""Says whether an engine is just full, so that one more request would only wait in it.

An engine's own queue is first come, first served. Kept short, it leaves the order to ours. Two things fill
an engine. Prompts that it has yet to compute are counted as they are sent, so a burst shows at once. The
number of requests that it can run is learned from its gauge of waiting ones.
"""

import math

from llmproxy.fleet.endpoint import Endpoint

# A burst or one long prompt makes a queue too. Only one that stands this long shows an overload.
_STANDING = 2.0
_FLOOD = 1.0  # So do this many seconds of prompts to compute, on every endpoint at once.
_TARGET_WAIT = 0.15  # The engine's queue should hold about this much time's worth of requests.
_TARGET_BACKLOG = 0.3  # The seconds of prefill that an engine should have before it, about one step.
_BACKLOG_STEP = 1.25
_UNUSED = 5.0  # A limit that the load has not reached for this long is lifted.
_FIRST_STEP = 0.02
# If others send more than this share of the load, holding would only hand them our place.
_OUTSIDE_SHARE = 0.25
# A replica may always have this share of the limit, since its peers refill their own places first.
_OWN_SHARE = 0.125
# Short requests may have this share on top of the load. Unbounded, a flood of them would starve the rest.
_SHORT_SHARE = 0.125
_QUIET = 5.0
# An overloaded engine is the likeliest to miss scrapes, and a line that is let loose cannot be taken back.
_TRUSTED_FOR = 30.0


def is_flooded(endpoint: Endpoint, now: float) -> bool:
    """Whether the prompts that it has been sent will make a standing queue."""
    return _backlog(endpoint, now) > _FLOOD


class Level:
    def __init__(self) -> None:
        self.limit: float | None = None  # Of the load. There is none until a queue has stood.
        self._max_backlog = _TARGET_BACKLOG
        self._queued_since = math.inf
        self._queued_at = self._backlogged_at = -math.inf
        self._reached_at = 0.0
        self._step = 0.0
        self._rate = 0.0  # Of requests that end, each second.
        self._finished = 0
        self._scraped_at = 0.0

    def is_recent(self, now: float) -> bool:
        return self._scraped_at > 0 and now - self._scraped_at < _TRUSTED_FOR

    def is_overloaded(self, endpoint: Endpoint, now: float) -> bool:
        return self.limit is not None or is_flooded(endpoint, now)

    def has_room(self, endpoint: Endpoint, now: float) -> bool:
        if _is_filled_by_others(endpoint):
            return True
        if self.limit is not None:
            if endpoint.load + 1 >= self.limit:
                self._reached_at = now
            if endpoint.load >= self.limit and endpoint.sequences >= self.limit * _OWN_SHARE:
                return False
        if _backlog(endpoint, now) > self._max_backlog and endpoint.prefill.tokens:
            self._backlogged_at = now
            return False
        return True

    def has_room_for_short(self, endpoint: Endpoint, longest_short: float) -> bool:
        """Asked after `has_room` has said no. `longest_short` is in prompt tokens."""
        running = sum(lease.prompt_tokens <= longest_short for lease in endpoint.leases)
        return running < max((self.limit or endpoint.load) * _SHORT_SHARE, 2)

    def is_quiet(self, now: float) -> bool:
        """Whether nobody has waited for the engine of late, in its queue or in ours."""
        return now - self._queued_at > _QUIET

    def record_waiter(self, now: float) -> None:
        self._queued_at = now

    def record_scrape(self, endpoint: Endpoint, waiting: int, now: float) -> None:
        was_reached = self._reached_at >= self._scraped_at
        was_backlogged = self._backlogged_at >= self._scraped_at
        self._measure_rate(endpoint, now)
        excess = waiting - max(self._rate * _TARGET_WAIT, 1)
        if excess > 0:
            self._max_backlog = max(self._max_backlog / _BACKLOG_STEP, _TARGET_BACKLOG)
        elif was_backlogged and not waiting:
            # The engine takes all that it gets, so first tokens are late for some other reason than a queue.
            in_use = min(self._max_backlog, _backlog(endpoint, now))
            self._max_backlog = max(in_use * _BACKLOG_STEP, _TARGET_BACKLOG)
        self._queued_since = min(self._queued_since, now) if excess > 0 else math.inf
        if excess > 0:
            self._queued_at = now
        is_standing = self.limit is not None or was_backlogged or now - self._queued_since >= _STANDING
        if _is_filled_by_others(endpoint):
            self.limit = None
        elif excess > 0 and is_standing:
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


def _backlog(endpoint: Endpoint, now: float) -> float:
    """The seconds that it will take to compute the prompts that all replicas have sent."""
    prefill = endpoint.prefill
    return (prefill.backlog(now) + endpoint.peer_prefill) * prefill.pace.seconds_per_token


def _is_filled_by_others(endpoint: Endpoint) -> bool:
    return endpoint.outside > endpoint.load * _OUTSIDE_SHARE
