"""Takes a request from its pool's candidates to a lease: pre-schedule, admit, filter, score, pick."""

import asyncio
import random
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from llmproxy.admission.contracts import PreSchedule, Ready
from llmproxy.admission.queue import WaitQueue
from llmproxy.admission.ticket import Ticket
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool, Serving
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision, Scheduler
from llmproxy.state.sessions import Binding, Sessions
from llmproxy.telemetry.records import Attempt

_BUSY_RECHECK = 0.1


class Gate:
    def __init__(
        self,
        pool: Pool,
        queue: WaitQueue,
        sessions: Sessions,
        on_plugin_error: Callable[[object, Exception], None],
    ) -> None:
        self.pool, self._queue, self._sessions, self._on_plugin_error = pool, queue, sessions, on_plugin_error
        self.plugin: PreSchedule = Ready()
        self.scheduler = Scheduler((), (), on_plugin_error)
        self.on_pick: Sequence[Callable[[Request, Endpoint], None]] = ()
        self._wake: asyncio.TimerHandle | None = None
        pool.on_capacity.append(partial(queue.advance, pool))

    async def pre_schedule(self, ticket: Ticket) -> None:
        request, plugin = ticket.request, self.plugin
        if request.pinned and not request.computes:
            return  # looking up a stored response is no reason to wake a pool
        started = monotonic()
        self._find_session(ticket, started)
        try:
            ticket.offered = await plugin.candidates(request) or ()
        except Refused:
            raise
        except Exception as error:
            self._on_plugin_error(plugin, error)
            raise Refused(
                500, "plugin_error", "The pre-schedule plugin failed; see the proxy's log."
            ) from None
        finally:
            ticket.record.queued += monotonic() - started

    async def admit(self, ticket: Ticket) -> Lease:
        ticket.lease = None
        while ticket.lease is None:
            try:
                if not self._try_lease(ticket):
                    await self._wait_for_room(ticket)
            except Refused as refusal:
                if refusal.code != "no_endpoint" or not self._may_wait_again(ticket):
                    raise
                await self.pre_schedule(ticket)
        return ticket.lease

    def _may_wait_again(self, ticket: Ticket) -> bool:
        hook = getattr(self.plugin, "may_wait_again", None)
        ticket.request.waited = ticket.record.queued
        # Nothing was offered if the plugin gave up, or was passed over.
        return bool(hook and ticket.offered and hook(ticket.request))

    def untried(self, ticket: Ticket) -> list[Endpoint]:
        """The endpoints that a retry could go to, and on which the request has not failed."""
        return [endpoint for endpoint in self._usable(ticket) if endpoint not in ticket.avoid]

    def has_ready(self, ticket: Ticket) -> bool:
        return any(endpoint.state is State.READY for endpoint in self._usable(ticket))

    def dry_run(self, ticket: Ticket) -> None:
        """Records the decision that `admit` would make now, and changes nothing."""
        usable = self._candidates(ticket)
        self._decide(ticket, self._with_room(ticket.request, usable) or usable)

    async def _wait_for_room(self, ticket: Ticket) -> None:
        request, record, timeout = ticket.request, ticket.record, self._queue.limits.timeout
        # A request that the filters would shed among these full endpoints is shed now, not after a wait.
        decision = Decision(self._candidates(ticket))
        try:
            self.scheduler.narrow(request, decision)
        except Refused:
            record.attempts.append(Attempt(decision))
            raise
        offered = None if isinstance(ticket.offered, Serving) else tuple(ticket.offered)
        wants, started = (request.model, request.pinned, offered, ticket.avoid), monotonic()
        try:
            admitted = await self._queue.wait(request, lambda: self._try_lease(ticket), wants, timeout)
        finally:
            record.queued += monotonic() - started
        if not admitted:
            raise Refused(429, "queue_timeout", f"No endpoint had room within {timeout:g} s.", retry_after=1)

    def _try_lease(self, ticket: Ticket) -> bool:
        """Never awaits, so what it sees is still true when the lease is taken."""
        request, record = ticket.request, ticket.record
        candidates = self._with_room(request, self._candidates(ticket))
        if not candidates:
            self._wake_when_not_busy()
            return False
        endpoint, earlier = self._decide(ticket, candidates)
        now = request.now
        lease = Lease(self.pool, endpoint, request.blocks, request.prompt_tokens, request.stream, now)
        ticket.lease, record.endpoint, record.predicted_cached = lease, endpoint, lease.cached_tokens
        # Binding at the pick keeps a new session's concurrent requests together. A retry binds anew.
        if request.computes:
            binding = (request.label, self.pool.name, record.target, endpoint.name)
            self._sessions.bind(ticket.session_key, binding, earlier, ticket.minted, now)
        for hook in self.on_pick:
            hook(request, endpoint)
        record.scheduling += monotonic() - now
        return True

    def _decide(self, ticket: Ticket, candidates: Sequence[Endpoint]) -> tuple[Endpoint, list[Binding]]:
        request, pool = ticket.request, self.pool
        now = request.now = monotonic()
        bindings = self._find_session(ticket, now)
        if pool.returning:
            candidates = _with_slow_return(candidates, request, first=not ticket.record.attempts)
        decision = Decision(candidates)
        ticket.record.attempts.append(Attempt(decision))
        if request.pinned:
            ticket.record.pinned = True
            if not request.computes:
                decision.chosen = candidates[0]  # no filter may shed a cancel, which frees the engine
                return decision.chosen, bindings
        return self.scheduler.pick(request, decision), bindings

    def _find_session(self, ticket: Ticket, now: float) -> list[Binding]:
        """The session may move while a request waits, so this is asked again at each decision."""
        bindings = [] if ticket.minted else self._sessions.bindings(ticket.session_key, now)
        if bindings:
            ticket.request.session_endpoint = _home(bindings, ticket.request)
            if not ticket.record.attempts:
                ticket.record.session_endpoint = ticket.request.session_endpoint
        return bindings

    def _usable(self, ticket: Ticket) -> Sequence[Endpoint]:
        request = ticket.request
        if request.pinned:
            owner = self.pool.by_name.get(request.pinned)
            return self.pool.usable([owner] if owner else [], "")
        if isinstance(ticket.offered, Serving):
            return self.pool.serving(request.model)
        return self.pool.usable(ticket.offered, request.model)

    def _candidates(self, ticket: Ticket) -> Sequence[Endpoint]:
        usable = self._usable(ticket)
        if not usable:
            raise _no_endpoint(ticket.request)
        if ticket.avoid:
            usable = [endpoint for endpoint in usable if endpoint not in ticket.avoid] or usable
        # Before room is looked at: waiting for a sound endpoint beats being turned away by this one.
        now = monotonic()
        if self.pool.returning or self.pool.busy_until > now:
            return [endpoint for endpoint in usable if _accepts_new_work(endpoint, now)] or usable
        return usable

    def _wake_when_not_busy(self) -> None:
        """Nothing else tells the queue that an endpoint with room is no longer passed over."""
        if self._wake is None and self.pool.busy_until > monotonic():
            self._wake = asyncio.get_running_loop().call_later(_BUSY_RECHECK, self._woken)

    def _woken(self) -> None:
        self._wake = None
        self._queue.advance(self.pool)

    def _with_room(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        cap = self.pool.max_in_flight
        if cap is None or (request.pinned and not request.computes):
            return candidates
        return [endpoint for endpoint in candidates if endpoint.in_flight < cap]


def _home(bindings: list[Binding], request: Request) -> str:
    """Where the session last used this model, or else the pool."""
    in_pool = [binding for binding in bindings if binding.pool == request.pool.name]
    for binding in in_pool:
        if binding.model == request.label:
            return binding.endpoint
    return in_pool[0].endpoint if in_pool else ""


def _accepts_new_work(endpoint: Endpoint, now: float) -> bool:
    """Not while it turns requests away, or has its one trial request."""
    health = endpoint.health
    in_trial = health.on_trial and any(lease.queued_at >= health.tried_since for lease in endpoint.leases)
    return health.busy_until <= now and not in_trial


def _with_slow_return(candidates: Sequence[Endpoint], request: Request, first: bool) -> Sequence[Endpoint]:
    """A due trial takes the next request with no session, since a cold cache might never win one."""
    home, now = request.session_endpoint, request.now
    if (
        first
        and not home
        and (due := [e for e in candidates if e.health.on_trial and _accepts_new_work(e, now)])
    ):
        return due
    return [e for e in candidates if e.name == home or random.random() < e.health.share(now)] or candidates


def _no_endpoint(request: Request) -> Refused:
    endpoints = request.pool.endpoints
    if request.pinned:
        cause = "the endpoint that holds the stored response is not ready"
    elif not endpoints:
        cause = "it has no endpoints"
    elif any(endpoint.state is State.READY for endpoint in endpoints):
        cause = "none of its ready endpoints lists that model"
    else:
        cause = f"its endpoints are {' or '.join(sorted({endpoint.state for endpoint in endpoints}))}"
    message = f"The pool {request.pool.name!r} cannot serve {quoted(request.model)} now: {cause}."
    return Refused(503, "no_endpoint", message, retry_after=2)
