"""The one place where requests wait: bounded in count, bytes and time.

A waiter brings an `attempt`, which the queue calls whenever its pool may have changed. The attempt
takes what it waited for there and then, so no newcomer can slip in between the wake-up and the use.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from llmproxy.config.schema import Criticality, Queue
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.request import Request

_RANK = tuple(Criticality)


@dataclass(slots=True, eq=False)
class _Waiter:
    request: Request
    attempt: Callable[[], bool]
    wants: Hashable
    turn: "asyncio.Future[None]"


# One client key's waiters in one class, oldest first. A dict, so that any of them can leave at once.
_Lane = dict[_Waiter, None]


class WaitQueue:
    def __init__(self, limits: Queue) -> None:
        self.limits = limits
        self.waiting: Counter[Pool] = Counter()
        self._bytes = 0
        # A class's lanes stand in the order of their turns.
        self._lanes: defaultdict[tuple[Pool, Criticality], dict[str, _Lane]] = defaultdict(dict)

    async def wait(
        self, request: Request, attempt: Callable[[], bool], wants: Hashable, timeout: float
    ) -> bool:
        """Returns True once `attempt` has, or False after `timeout`. What `attempt` raises is raised here.

        Waiters with equal `wants` wait for the same thing: when one cannot go on, the rest are not tried.
        """
        self._make_room(request)
        waiter = _Waiter(request, attempt, wants, asyncio.get_running_loop().create_future())
        self._lanes[request.pool, request.criticality].setdefault(request.key_name, {})[waiter] = None
        self.waiting[request.pool] += 1
        self._bytes += request.size
        try:
            await asyncio.wait((waiter.turn,), timeout=timeout)
        finally:
            self._remove(waiter)
            if waiter.turn.done():
                waiter.turn.exception()  # or asyncio would log a refusal that crossed the client's leaving
        if not waiter.turn.done():
            return False
        waiter.turn.result()
        return True

    def advance(self, pool: Pool) -> None:
        """Lets the pool's waiters try: by class, and within a class one for each key in turn."""
        if pool not in self.waiting:
            return
        blocked: set[Hashable] = set()
        for criticality in _RANK:
            lanes = self._lanes.get((pool, criticality), {})
            keys = list(lanes)
            while keys:
                keys = [key for key in keys if self._serve_one(lanes, key, blocked)]

    def _serve_one(self, lanes: dict[str, _Lane], key: str, blocked: set[Hashable]) -> bool:
        for waiter in lanes.get(key, ()):
            if waiter.wants in blocked:
                continue
            try:
                if not waiter.attempt():
                    blocked.add(waiter.wants)
                    continue
                waiter.turn.set_result(None)
            except Exception as error:  # it belongs to the waiter, not to whoever freed the room
                waiter.turn.set_exception(error)
            lanes[key] = lanes.pop(key)
            self._remove(waiter)
            return True
        return False

    def _remove(self, waiter: _Waiter) -> None:
        request = waiter.request
        lanes = self._lanes.get((request.pool, request.criticality), {})
        lane = lanes.get(request.key_name, {})
        if waiter not in lane:
            return
        del lane[waiter]
        if not lane:
            del lanes[request.key_name]
        if not lanes:
            del self._lanes[request.pool, request.criticality]
        self._bytes -= request.size
        self.waiting[request.pool] -= 1
        if not self.waiting[request.pool]:
            del self.waiting[request.pool]

    def _make_room(self, request: Request) -> None:
        """Turns away the newcomer, or else waiters with less claim to a place than it has."""
        places = self.waiting.total() + 1 - self.limits.max_requests
        size = self._bytes + request.size - self.limits.max_bytes
        leaving, candidates = [], self._with_less_claim(request)
        while places > 0 or size > 0:
            if (waiter := next(candidates, None)) is None:
                raise _full()
            leaving.append(waiter)
            places, size = places - 1, size - waiter.request.size
        for waiter in leaving:
            self._remove(waiter)
            waiter.turn.set_exception(_full())

    def _with_less_claim(self, request: Request) -> Iterator[_Waiter]:
        """Those of lower classes, then the excess of longer lanes in its own class; the newest first."""
        own = self._lanes.get((request.pool, request.criticality), {}).get(request.key_name, ())
        for criticality in reversed(_RANK[_RANK.index(request.criticality) :]):
            fair = len(own) + 1 if criticality is request.criticality else 0
            groups = (group for (_, rank), group in self._lanes.items() if rank is criticality)
            for lane in sorted((lane for group in groups for lane in group.values()), key=len, reverse=True):
                yield from (
                    waiter for waiter, _ in zip(reversed(lane), range(len(lane) - fair), strict=False)
                )


def _full() -> Refused:
    return Refused(429, "queue_full", "No endpoint has room, and the wait queue is full.", retry_after=1)
