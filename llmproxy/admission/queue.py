"""The one place where requests wait. It is bounded in count and bytes.

A waiter brings an `attempt`, which the queue calls whenever its pool may have changed. The attempt
takes what it waited for there and then, so no newcomer can slip in between the wake-up and the use.
"""

import asyncio
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from llmproxy.admission.line import Attempt, Line, Waiter
from llmproxy.config.schema import Queue
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.request import Request

# A pool has a held group for each endpoint, and each attempt looks at every endpoint. To let all groups try
# at every event would cost the cube of the pool's size. This many looks take about a tenth of a core.
_LOOKS_PER_SECOND = 5000
_BURST = 0.2  # So many seconds' worth may be spent at once, which a small pool never needs.


@dataclass(slots=True)
class _Lane:
    """One key's waiters of one rank, the oldest first."""

    # A plain dict would walk over all who have left to find its last entry.
    waiters: OrderedDict[Waiter, None] = field(default_factory=OrderedDict)
    size: int = 0
    prompt_tokens: int = 0


class WaitQueue:
    def __init__(self, limits: Queue) -> None:
        self.limits = limits
        self.looks_per_second: float = _LOOKS_PER_SECOND
        self.waiting: Counter[Pool] = Counter()
        self._bytes = 0
        self._lines: dict[Pool, Line] = {}
        self._lanes: dict[tuple[int, str], _Lane] = {}
        self._waiters: dict[Request, Waiter] = {}

    def has_waiters(self, pool: Pool, wants: Hashable) -> bool:
        return pool in self._lines and wants in self._lines[pool]

    def tokens_waiting_like(self, request: Request) -> int:
        """The prompt tokens that wait under its key and rank, for any pool."""
        lane = self._lanes.get(_lane_of(request))
        return lane.prompt_tokens if lane else 0

    def charge(self, request: Request, tokens: float) -> None:
        if line := self._lines.get(request.pool):
            line.charge(request, tokens)

    async def wait(self, request: Request, attempt: Attempt, wants: Hashable, timeout: float) -> bool:
        """Gives True once `attempt` has succeeded, or False after `timeout`. Its errors are raised here."""
        return await self._wait(request, attempt, wants, False, timeout)

    async def hold(self, request: Request, attempt: Attempt, wants: Hashable, timeout: float) -> bool:
        """As `wait`, for a request that could go without."""
        return await self._wait(request, attempt, wants, True, timeout)

    def let_try(self, request: Request) -> None:
        """Lets one waiter try out of its turn, because what it waits for has changed."""
        if waiter := self._waiters.get(request):
            self._let_try(waiter, self._lines[request.pool])

    def advance(self, pool: Pool, is_concerned: Callable[[Waiter], bool] | None = None) -> None:
        """Lets the pool's waiters try, in their order.

        While attempts cost too much, it passes over the held ones that this event does not concern.
        """
        if not (line := self._lines.get(pool)):
            return
        now = pool.clock()
        if line.looks_earned_at < now + _BURST:
            is_concerned = None
        failures = 0
        for waiter in line.turns():
            if is_concerned is None or not waiter.is_held or is_concerned(waiter):
                self._let_try(waiter, line)
                failures += not waiter.turn.done()
        if is_concerned is None:
            looks = failures * len(pool.by_name)
            line.looks_earned_at = max(line.looks_earned_at, now) + looks / self.looks_per_second

    def _let_try(self, waiter: Waiter, line: Line) -> None:
        try:
            wants = waiter.attempt()
        except Exception as error:  # It belongs to the waiter, not to whoever freed the room.
            self._remove(waiter, was_served=False)
            waiter.turn.set_exception(error)
            return
        if wants is None:
            self._remove(waiter, was_served=True)
            waiter.turn.set_result(True)
        elif wants != waiter.wants:
            line.regroup(waiter, wants)

    async def _wait(
        self, request: Request, attempt: Attempt, wants: Hashable, is_held: bool, timeout: float
    ) -> bool:
        loop = asyncio.get_running_loop()
        waiter = Waiter(request, attempt, wants, is_held, loop.create_future())
        if not self._make_room(waiter):
            raise _full()
        self._add(waiter)
        timer = loop.call_later(timeout, self._time_out, waiter) if timeout < math.inf else None
        try:
            if is_held and self._lines[request.pool].is_first(waiter):
                # Its place may be ahead of one that does not fit.
                self.advance(request.pool, lambda each: each is waiter)
            await asyncio.wait((waiter.turn,))
            return waiter.turn.result()
        finally:
            if timer:
                timer.cancel()
            if waiter.turn.done():
                waiter.turn.exception()  # Otherwise asyncio would log a refusal that crossed a disconnect.
            else:
                self._remove(waiter, was_served=False)

    def _time_out(self, waiter: Waiter) -> None:
        if waiter.turn.done():
            return
        if waiter.is_held:
            # It is about to join an engine's queue, where it must not overtake those who were ahead of it.
            for earlier in self._lines[waiter.request.pool].ahead_of(waiter):
                self._give_up(earlier)
        self._give_up(waiter)

    def _give_up(self, waiter: Waiter) -> None:
        self._remove(waiter, was_served=waiter.is_held)
        waiter.turn.set_result(False)

    def _add(self, waiter: Waiter) -> None:
        request = waiter.request
        if request.pool not in self._lines:
            self._lines[request.pool] = Line()
            request.pool.has_line = True
        self._lines[request.pool].join(waiter)
        lane = self._lanes.setdefault(_lane_of(request), _Lane())
        lane.waiters[waiter] = None
        lane.size += request.size
        lane.prompt_tokens += request.prompt_tokens
        self.waiting[request.pool] += 1
        self._waiters[request] = waiter
        request.pool.background += request.is_background
        self._bytes += request.size

    def _remove(self, waiter: Waiter, was_served: bool) -> None:
        request = waiter.request
        self._lines[request.pool].leave(waiter, was_served)
        lane = self._lanes[_lane_of(request)]
        del lane.waiters[waiter]
        lane.size -= request.size
        lane.prompt_tokens -= request.prompt_tokens
        if not lane.waiters:
            del self._lanes[_lane_of(request)]
        del self._waiters[request]
        request.pool.background -= request.is_background
        self._bytes -= request.size
        self.waiting[request.pool] -= 1
        if not self.waiting[request.pool]:
            del self.waiting[request.pool]
            del self._lines[request.pool]
            request.pool.has_line = False

    def _make_room(self, newcomer: Waiter) -> bool:
        """Turns out waiters with less claim to a place than the newcomer, if that is enough."""
        places = len(self._waiters) + 1 - self.limits.max_requests
        size = self._bytes + newcomer.request.size - self.limits.max_bytes
        leaving = []
        candidates = self._with_less_claim(newcomer, by_size=size > 0)
        while places > 0 or size > 0:
            if (waiter := next(candidates, None)) is None:
                return False
            leaving.append(waiter)
            places -= 1
            size -= waiter.request.size
        for waiter in leaving:
            self._remove(waiter, was_served=False)
            waiter.turn.set_exception(_full())
        return True

    def _with_less_claim(self, newcomer: Waiter, by_size: bool) -> Iterator[Waiter]:
        """Yields lower ranks before higher, the key with the most first, and of that its newest.

        Among the newcomer's equals, a key only loses what it has beyond the newcomer's key.
        """

        def use_of(lane: _Lane) -> int:
            return lane.size if by_size else len(lane.waiters)

        own = _lane_of(newcomer.request)
        fair_use = use_of(self._lanes.get(own, _Lane())) + (newcomer.request.size if by_size else 1)
        for name in sorted(self._lanes, key=lambda name: (name[0], use_of(self._lanes[name])), reverse=True):
            if name[0] < own[0]:
                return
            use = use_of(self._lanes[name])
            for waiter in reversed(self._lanes[name].waiters):
                if name[0] == own[0] and use <= fair_use:
                    break
                yield waiter
                use -= waiter.request.size if by_size else 1


def _lane_of(request: Request) -> tuple[int, str]:
    return request.precedence, request.key_name


def _full() -> Refused:
    return Refused(429, "queue_full", "No endpoint has room, and the wait queue is full.", retry_after=1)
