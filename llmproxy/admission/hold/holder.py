"""Keeps a request in the wait queue for as long as the hold policy says, and then gets it its lease."""

import asyncio
import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from llmproxy.admission.candidates import candidates_for, usable, waits_for, with_room
from llmproxy.admission.hold.policy import HoldPolicy
from llmproxy.admission.hold.verdict import Reason, Verdict
from llmproxy.admission.line import Waiter
from llmproxy.admission.queue import WaitQueue
from llmproxy.admission.ranks import engines_for
from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision

_SHORTEST_TIMER = 0.1


class Scheduling(Protocol):
    """What the gate does for a holder. None of it awaits."""

    policy: HoldPolicy | None  # None while holding is off.

    def narrow(
        self, ticket: Ticket, candidates: Sequence[Endpoint]
    ) -> tuple[Decision, Sequence[Endpoint]]: ...

    def lease(self, ticket: Ticket, decision: Decision, kept: Sequence[Endpoint]) -> None: ...

    def try_lease(self, ticket: Ticket) -> bool: ...

    def recheck_soon(self) -> None: ...


class _HeldFor(NamedTuple):
    """Held requests that are equal in this stand in one line."""

    candidates: Hashable
    is_background: bool
    reason: Reason | None
    home: Endpoint | None
    is_short: bool


class Holder:
    def __init__(self, pool: Pool, queue: WaitQueue, gate: Scheduling) -> None:
        self._pool = pool
        self._queue = queue
        self._gate = gate
        self._cache_timers: dict[Ticket, asyncio.TimerHandle] = {}

    async def hold(self, ticket: Ticket, policy: HoldPolicy) -> None:
        """Returns with a lease, or without one when the request is to go as if there were no holding."""
        request = ticket.request
        if not ticket.has_arrived and request.computes:
            ticket.has_arrived = True
            candidates = engines_for(request, usable(ticket))
            policy.record_arrival(
                request, candidates, self._queue.tokens_waiting_like(request), self._pool.clock()
            )
        if request.is_background:
            # Its turns come with time and not with events, so the line must look before a newcomer does.
            self._queue.advance(self._pool, lambda _: False)
        max_wait = None if request.is_background else self._pool.config.hold.max_wait
        patience = math.inf if max_wait is None else max_wait - ticket.seconds_held
        if patience <= 0 or not request.computes or (wants := self._try(ticket, is_in_line=False)) is None:
            return
        request.was_held = True
        if ticket.on_hold:
            ticket.on_hold()
        try:
            await self._queue.hold(request, partial(self._try, ticket, True), wants, patience)
        except Refused as refusal:
            if refusal.code != "queue_full" or self._is_in_the_way(request, policy):
                raise
        finally:
            policy.record_end_of_hold(request)
            self._set_held(ticket, None)
            if timer := self._cache_timers.pop(ticket, None):
                timer.cancel()

    def dry_run(self, ticket: Ticket, candidates: Sequence[Endpoint]) -> tuple[Decision, Sequence[Endpoint]]:
        """Narrows the candidates as `hold` would, and notes in the record why the request would wait."""
        request, policy = ticket.request, self._gate.policy
        if not (policy and (policy.is_engaged or request.is_background) and request.computes):
            return self._gate.narrow(ticket, with_room(request, candidates) or candidates)
        choice = self._worth_waiting_for(request, candidates)
        decision, kept = self._gate.narrow(ticket, choice or candidates)
        if not choice:
            return decision, kept
        verdict = policy.decide(request, kept, request.now)
        if verdict.reason and (not verdict.allowed or self._has_line(_held_for(ticket, verdict))):
            ticket.record.hold_reason = _label(request, verdict.reason)
        return decision, _keep_allowed(policy, decision, kept, verdict)

    def _try(self, ticket: Ticket, is_in_line: bool) -> Hashable | None:
        """Gives what the request must wait for, or None when it need not wait here."""
        request, gate, policy = ticket.request, self._gate, self._gate.policy
        candidates = self._worth_waiting_for(request, candidates_for(ticket, self._pool.clock()))
        if policy and policy.is_engaged and candidates:
            decision, kept = gate.narrow(ticket, candidates)
            verdict = policy.decide(request, kept, request.now)
            wants = _held_for(ticket, verdict)
            if verdict.allowed and (is_in_line or not self._has_line(wants)):
                policy.record_end_of_hold(request)
                gate.lease(ticket, decision, _keep_allowed(policy, decision, kept, verdict))
                return None
            if verdict.reason:
                self._note_hold(ticket, policy, kept, verdict)
                return wants
        if is_in_line:
            gate.try_lease(ticket)  # It takes its lease now, so that no newcomer gets there first.
        return None

    def _note_hold(
        self, ticket: Ticket, policy: HoldPolicy, candidates: Sequence[Endpoint], verdict: Verdict
    ) -> None:
        request = ticket.request
        policy.record_hold(request, candidates, verdict, request.now)
        self._set_held(ticket, verdict.reason)
        self._gate.recheck_soon()
        has_own_deadline = request.is_background or self._pool.config.hold.max_wait is not None
        if verdict.reason is Reason.CACHE and not has_own_deadline and ticket not in self._cache_timers:
            self._time_cache_wait(ticket, policy, policy.patience_for_cache(request) - ticket.seconds_held)

    def _time_cache_wait(self, ticket: Ticket, policy: HoldPolicy, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._cache_timers[ticket] = loop.call_later(seconds, self._end_cache_wait, ticket, policy)

    def _end_cache_wait(self, ticket: Ticket, policy: HoldPolicy) -> None:
        """Lets the request out of the cache's line, unless that has grown. It may still wait for fairness."""
        request = ticket.request
        waited = ticket.seconds_held + self._pool.clock() - ticket.held_since
        if (left := policy.patience_for_cache(request) - waited) > _SHORTEST_TIMER:
            self._time_cache_wait(ticket, policy, left)
        else:
            request.skips_cache_line = True
            self._queue.let_try(request)

    def _has_line(self, wants: Hashable) -> bool:
        return self._queue.has_waiters(self._pool, wants)

    def _is_in_the_way(self, request: Request, policy: HoldPolicy) -> bool:
        """Whether a request that has no place in the queue would make others wait if it were forwarded."""
        is_heavy = request.is_background or self._queue.tokens_waiting_like(request) > 0
        return is_heavy and policy.users.besides(request) > 0

    def _worth_waiting_for(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """A cap would let the line loose, unless full endpoints count too for those who wait for just one."""
        is_choosy = request.is_background or (self._pool.is_short_of_cache and not request.is_critical)
        return candidates if is_choosy else with_room(request, candidates)

    def _set_held(self, ticket: Ticket, reason: Reason | None) -> None:
        record, held = ticket.record, self._pool.held
        now = self._pool.clock()
        if ticket.hold_reason:
            held[ticket.hold_reason] -= 1
            seconds = now - ticket.held_since
            ticket.held_for[ticket.hold_reason] = ticket.held_for.get(ticket.hold_reason, 0) + seconds
            record.held += seconds
            ticket.note_wait(seconds)
        ticket.hold_reason = _label(ticket.request, reason) if reason else ""
        ticket.held_since = now
        if reason:
            held[ticket.hold_reason] += 1
            ticket.begin_wait(ticket.hold_reason, now)
        record.is_held = reason is not None
        # A long wait for the cache often ends with a moment in the other line, which explains little.
        record.hold_reason = ticket.hold_reason or max(ticket.held_for, key=ticket.held_for.__getitem__)


def wants_a_place_on(endpoint: Endpoint, waiter: Waiter) -> bool:
    """Room in a cache comes with time instead, so no event concerns those who wait for that."""
    wants = waiter.wants
    if not (isinstance(wants, _HeldFor) and wants.reason is Reason.FAIRNESS):
        return False
    is_wanted = wants.home is None or wants.home.server is endpoint.server
    return is_wanted and endpoint.serves(waiter.request.model)


def _keep_allowed(
    policy: HoldPolicy, decision: Decision, kept: Sequence[Endpoint], verdict: Verdict
) -> Sequence[Endpoint]:
    if 0 < len(verdict.allowed) < len(kept):
        decision.trail.append((policy, verdict.allowed))
    return verdict.allowed or kept


def _held_for(ticket: Ticket, verdict: Verdict) -> _HeldFor:
    is_background = ticket.request.is_background
    return _HeldFor(waits_for(ticket), is_background, verdict.reason, verdict.home, verdict.is_short)


def _label(request: Request, reason: Reason) -> str:
    """Whatever background work waits for, it is no sign that the fleet is too small."""
    return str(Reason.BACKGROUND if request.is_background else reason)
