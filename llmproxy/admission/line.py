"""The order in which one pool's waiters get their turns: by class, and then fairly among keys.

This is start-time fair queuing, counted in tokens. A waiter's place is the virtual time at which its key's
earlier waiters will have had their share. So a key with little waiting goes ahead of one with much.
"""

import asyncio
import heapq
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count

from llmproxy.scheduling.request import Request

# It gives None once it has taken what it waited for, and otherwise what it is waiting for now.
Attempt = Callable[[], Hashable | None]
Place = tuple[int, float, int]


@dataclass(slots=True, eq=False)
class Waiter:
    request: Request
    attempt: Attempt
    wants: Hashable  # Waiters that want the same are served in order, and none overtakes the first.
    is_held: bool  # It could be forwarded at any time, whereas any other has nowhere to go.
    turn: "asyncio.Future[bool]"
    place: Place = (0, 0.0, 0)


class _Group:
    """Waiters that want the same. One that leaves stays in the heap until it comes to the top."""

    def __init__(self) -> None:
        self.waiters: dict[Place, Waiter] = {}
        self._heap: list[Place] = []

    def add(self, waiter: Waiter) -> None:
        self.waiters[waiter.place] = waiter
        heapq.heappush(self._heap, waiter.place)
        if len(self._heap) > 2 * len(self.waiters) + 64:
            self._heap = sorted(self.waiters)

    def first(self) -> Waiter:
        while self._heap[0] not in self.waiters:
            heapq.heappop(self._heap)
        return self.waiters[self._heap[0]]


class Line:
    def __init__(self) -> None:
        self.looks_earned_at = 0.0  # When the queue will have earned what its failed attempts have cost.
        self._groups: dict[Hashable, _Group] = {}
        self._arrivals = count()
        self._virtual_time: dict[int, float] = {}  # By rank.
        self._next_start: dict[tuple[int, str], float] = {}  # By rank and key.

    def __contains__(self, wants: Hashable) -> bool:
        return wants in self._groups

    def join(self, waiter: Waiter) -> None:
        request = waiter.request
        request.has_queued = True
        lane = request.precedence, request.key_name
        start = max(self._virtual_time.get(request.precedence, 0), self._next_start.get(lane, 0))
        self._next_start[lane] = start + request.cost / request.weight
        waiter.place = request.precedence, start, next(self._arrivals)
        self._add(waiter)

    def leave(self, waiter: Waiter, was_served: bool) -> None:
        self._remove(waiter)
        rank, start, _ = waiter.place
        if was_served:
            # It may have overtaken another group. If the time followed it, so would a newcomer's place.
            firsts = (group.first().place for group in self._groups.values())
            start = min([start, *(place[1] for place in firsts if place[0] == rank)])
            self._virtual_time[rank] = max(self._virtual_time.get(rank, 0), start)
        else:
            self.charge(waiter.request, -waiter.request.cost)

    def charge(self, request: Request, tokens: float) -> None:
        """Corrects what a request was expected to cost. Its key's later requests move accordingly."""
        lane = request.precedence, request.key_name
        if lane in self._next_start:
            self._next_start[lane] += tokens / request.weight

    def regroup(self, waiter: Waiter, wants: Hashable) -> None:
        self._remove(waiter)
        waiter.wants = wants
        self._add(waiter)

    def turns(self) -> Iterator[Waiter]:
        """Yields waiters in order. A group is finished with once its first waiter stays where it is."""
        firsts = [
            (group.first().place, number, wants) for number, (wants, group) in enumerate(self._groups.items())
        ]
        heapq.heapify(firsts)
        while firsts:
            _, number, wants = heapq.heappop(firsts)
            if group := self._groups.get(wants):
                yield (waiter := group.first())
                if group.waiters and waiter.place not in group.waiters:
                    heapq.heappush(firsts, (group.first().place, number, wants))

    def is_first(self, waiter: Waiter) -> bool:
        return self._groups[waiter.wants].first() is waiter

    def ahead_of(self, waiter: Waiter) -> Iterator[Waiter]:
        """Yields those of its group that come first. The caller takes each out of the line."""
        group = self._groups[waiter.wants]
        while (first := group.first()) is not waiter:
            yield first

    def _add(self, waiter: Waiter) -> None:
        if waiter.wants not in self._groups:
            self._groups[waiter.wants] = _Group()
        self._groups[waiter.wants].add(waiter)

    def _remove(self, waiter: Waiter) -> None:
        group = self._groups[waiter.wants]
        del group.waiters[waiter.place]
        if not group.waiters:
            del self._groups[waiter.wants]
