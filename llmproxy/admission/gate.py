"""Takes a request from its pool's candidates to a lease: pre-schedule, admit, filter, score, pick."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from llmproxy.admission import aftermath
from llmproxy.admission.candidates import candidates_for, usable, with_room, with_slow_start
from llmproxy.admission.contracts import PreSchedule, Ready
from llmproxy.admission.hold.policy import HoldPolicy, Reason, Verdict
from llmproxy.admission.line import Waiter
from llmproxy.admission.queue import WaitQueue
from llmproxy.admission.ranks import engines_for
from llmproxy.admission.ticket import Ticket
from llmproxy.admission.versions import session_version, with_version
from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool, Serving
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.engine_series import MAX_RANKS
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision, Scheduler
from llmproxy.sessions import Binding, Sessions

_RECHECK = 0.1


class _HeldFor(NamedTuple):
    """Held requests that are equal in this stand in one line."""

    candidates: Hashable
    reason: Reason | None
    home: Endpoint | None
    is_short: bool


class Gate:
    def __init__(
        self,
        pool: Pool,
        queue: WaitQueue,
        sessions: Sessions,
        on_plugin_error: Callable[[object, Exception], None],
    ) -> None:
        self.pool = pool
        self.plugin: PreSchedule = Ready()
        self.scheduler = Scheduler((), (), on_plugin_error)
        self.on_pick: Sequence[Callable[[Request, Endpoint], None]] = ()
        self._policy: HoldPolicy | None = None
        self._queue = queue
        self._sessions = sessions
        self._on_plugin_error = on_plugin_error
        self._recheck: asyncio.TimerHandle | None = None
        pool.on_capacity.append(self._capacity_changed)

    def set_holding(self, enabled: bool) -> None:
        """A policy that stays on keeps what it has learned."""
        self._policy = (self._policy or HoldPolicy(self.pool)) if enabled else None
        self.pool.is_short_of_cache &= enabled
        self.pool.cache.is_crowded &= enabled

    def scraped(self, endpoint: Endpoint) -> None:
        # No request is held for a prefill server, so its queue and its cache are no reason to hold one.
        if self._policy and decodes(endpoint):
            self._policy.record_scrape(endpoint, monotonic())
            self._queue.advance(self.pool, partial(_wants_a_place_on, endpoint))

    def _capacity_changed(self, endpoint: Endpoint | None) -> None:
        if self.pool in self._queue.waiting:
            self._queue.advance(self.pool, partial(_gains_from_release, endpoint) if endpoint else None)

    async def enter(self, ticket: Ticket) -> Lease:
        """Only a request's first attempt in the pool is pre-scheduled."""
        last, ticket.lease = ticket.lease, None
        if last or ticket.broken:
            await aftermath.review(ticket, last)
        if not ticket.request.is_underway:
            await self.pre_schedule(ticket)
        lease = await self.admit(ticket)
        while ticket.broken and not await aftermath.is_fit(ticket, lease):
            ticket.avoid += (lease.endpoint,)
            ticket.record.attempts[-1].failure = Failure.UNREACHABLE
            lease.turned_down()
            lease.release()
            ticket.lease = None
            lease = await self.admit(ticket)
        return lease

    async def pre_schedule(self, ticket: Ticket) -> None:
        request, plugin = ticket.request, self.plugin
        if request.pinned and not request.computes:
            return  # Looking up a stored response is no reason to wake a pool.
        started = monotonic()
        self._find_session(ticket, started)
        try:
            ticket.offered = await plugin.candidates(request) or ()
        except Refused:
            raise
        except Exception as error:
            self._on_plugin_error(plugin, error)
            message = "The pre-schedule plugin failed; see the proxy's log."
            raise Refused(500, "plugin_error", message) from None
        finally:
            ticket.note_wait(monotonic() - started)

    async def admit(self, ticket: Ticket) -> Lease:
        """Takes a ticket that has been pre-scheduled, and holds no lease."""
        while True:
            try:
                if self._policy and self._policy.is_watching:
                    await self._hold(ticket, self._policy)
                if ticket.lease is None and not self._try_lease(ticket):
                    await self._wait_for_room(ticket)
            except Refused as refusal:
                if refusal.code != "no_endpoint" or not self._may_wait_again(ticket):
                    raise
                await self.pre_schedule(ticket)
            if lease := ticket.lease:
                return lease

    def has_just_filled(self, request: Request) -> bool:
        """Whether the request would be the first to find every endpoint at `max_in_flight`."""
        if self.pool.max_in_flight is None or self.pool in self._queue.waiting:
            return False
        return all(endpoint.full for endpoint in self.pool.serving(request.model))

    def untried(self, ticket: Ticket) -> list[Endpoint]:
        """The endpoints that a retry could go to, and on which the request has not failed."""
        return [endpoint for endpoint in usable(ticket) if endpoint not in ticket.avoid]

    def has_ready(self, ticket: Ticket) -> bool:
        """Whether the request could move.

        One that has left a hung engine stays where it is. The next may only be slow, as the first may be.
        """
        if any(lease.endpoint.health.is_hung for lease in ticket.broken):
            return False
        current = ticket.lease and ticket.lease.endpoint
        return any(each.state is State.READY and each is not current for each in usable(ticket))

    def dry_run(self, ticket: Ticket) -> None:
        """Records the decision that `enter` would make now, and sends and counts nothing."""
        request = ticket.request
        candidates = candidates_for(ticket, monotonic())
        policy = self._policy if self._policy and self._policy.is_engaged and _may_be_held(request) else None
        choice = self._worth_waiting_for(request, candidates) if policy else with_room(request, candidates)
        decision, kept = self._filter(ticket, choice or candidates)
        if policy and choice:
            verdict = policy.decide(request, kept, request.now)
            if not verdict.allowed or self._queue.has_waiters(self.pool, _held_for(ticket, verdict)):
                ticket.record.hold_reason = str(verdict.reason or "")
            kept = self._keep_allowed(decision, kept, verdict)
        self._pick(ticket, decision, kept)

    def _may_wait_again(self, ticket: Ticket) -> bool:
        hook = getattr(self.plugin, "may_wait_again", None)
        ticket.request.waited = ticket.waited
        # Nothing was offered if the plugin gave up, or was passed over.
        return bool(hook and ticket.offered and hook(ticket.request))

    # Holding: the request could go now, but the fleet does better if it waits.

    async def _hold(self, ticket: Ticket, policy: HoldPolicy) -> None:
        """Returns with a lease, or without one when the request is to go as if there were no holding."""
        request = ticket.request
        if not ticket.has_arrived:
            ticket.has_arrived = True
            policy.record_arrival(request, engines_for(request, usable(ticket)), monotonic())
        patience = self.pool.config.hold.max_wait - sum(ticket.held_for.values())
        if patience <= 0 or not _may_be_held(request):
            return
        if (wants := self._try_past_hold(ticket, is_in_line=False)) is None:
            return
        request.was_held = True
        if ticket.on_hold:
            ticket.on_hold()
        try:
            await self._queue.hold(request, partial(self._try_past_hold, ticket, True), wants, patience)
        finally:
            policy.record_end_of_hold(request)
            self._set_held(ticket, None)

    def _try_past_hold(self, ticket: Ticket, is_in_line: bool) -> Hashable | None:
        """Gives what the request must wait for, or None when it need not wait here."""
        request, policy = ticket.request, self._policy
        candidates = self._worth_waiting_for(request, candidates_for(ticket, monotonic()))
        if not (policy and policy.is_engaged and candidates):
            self._let_go(ticket, is_in_line)
            return None
        decision, kept = self._filter(ticket, candidates)
        verdict = policy.decide(request, kept, request.now)
        if verdict.lacks_only_room:
            self._let_go(ticket, is_in_line)
            return None
        wants = _held_for(ticket, verdict)
        if verdict.allowed and (is_in_line or not self._queue.has_waiters(self.pool, wants)):
            policy.record_end_of_hold(request)
            self._lease(ticket, decision, self._keep_allowed(decision, kept, verdict))
            return None
        assert verdict.reason is not None
        policy.record_hold(request, kept, verdict, request.now)
        self._set_held(ticket, verdict.reason)
        self._recheck_soon()
        return wants

    def _let_go(self, ticket: Ticket, is_in_line: bool) -> None:
        """One that has waited takes its lease now, so that no newcomer gets there first."""
        if is_in_line:
            self._try_lease(ticket)

    def _worth_waiting_for(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """While caches are short, a full endpoint counts too. Otherwise a cap would let the line loose."""
        return candidates if self.pool.is_short_of_cache else with_room(request, candidates)

    def _keep_allowed(
        self, decision: Decision, kept: Sequence[Endpoint], verdict: Verdict
    ) -> Sequence[Endpoint]:
        if 0 < len(verdict.allowed) < len(kept):
            decision.trail.append((self._policy, verdict.allowed))
        return verdict.allowed or kept

    def _set_held(self, ticket: Ticket, reason: Reason | None) -> None:
        record = ticket.record
        now = monotonic()
        if ticket.hold_reason:
            self.pool.held[ticket.hold_reason] -= 1
            seconds = now - ticket.held_since
            ticket.held_for[ticket.hold_reason] = ticket.held_for.get(ticket.hold_reason, 0) + seconds
            record.held += seconds
            ticket.note_wait(seconds)
        ticket.hold_reason = str(reason or "")
        ticket.held_since = now
        if reason:
            self.pool.held[ticket.hold_reason] += 1
        record.is_held = reason is not None
        # A long wait for the cache often ends with a moment in the other line, which explains little.
        record.hold_reason = ticket.hold_reason or max(ticket.held_for, key=ticket.held_for.__getitem__)

    # Waiting for room: every candidate is at `max_in_flight`.

    async def _wait_for_room(self, ticket: Ticket) -> None:
        request, started = ticket.request, monotonic()
        timeout = self._queue.limits.timeout
        # A request that the filters would shed among these full endpoints is shed now, not after a wait.
        self._filter(ticket, candidates_for(ticket, started))
        wants = _waits_for(ticket)
        try:
            admitted = await self._queue.wait(
                request, lambda: None if self._try_lease(ticket) else wants, wants, timeout
            )
        finally:
            ticket.note_wait(monotonic() - started)
        if not admitted:
            raise Refused(429, "queue_timeout", f"No endpoint had room within {timeout:g} s.", retry_after=1)

    def _try_lease(self, ticket: Ticket) -> bool:
        """Never awaits, so what it sees is still true when the lease is taken."""
        now = monotonic()
        candidates = with_room(ticket.request, candidates_for(ticket, now))
        if candidates:
            self._lease(ticket, *self._filter(ticket, candidates))
        elif self.pool.busy_until > now:
            self._recheck_soon()
        return bool(candidates)

    def _recheck_soon(self) -> None:
        """No event tells the queue that a working set has aged, or that an endpoint is no longer busy."""
        if self._recheck is None:
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK, self._recheck_now)

    def _recheck_now(self) -> None:
        self._recheck = None
        self._queue.advance(self.pool, lambda _: False)
        if any(self.pool.held.values()):
            self._recheck_soon()  # They may have been passed over.

    # Scheduling.

    def _filter(self, ticket: Ticket, candidates: Sequence[Endpoint]) -> tuple[Decision, Sequence[Endpoint]]:
        request = ticket.request
        request.now = monotonic()
        self._find_session(ticket, request.now)
        if self.pool.returning:
            candidates = with_slow_start(request, candidates, ticket.is_first_attempt)
        decision = Decision(candidates)
        if request.pinned and not request.computes:
            return decision, candidates  # No filter may shed a cancel, which frees the engine.
        try:
            return decision, self.scheduler.narrow(request, decision)
        except Refused:
            ticket.note_decision(decision)
            raise

    def _pick(self, ticket: Ticket, decision: Decision, kept: Sequence[Endpoint]) -> Endpoint:
        ticket.note_decision(decision)
        ticket.record.pinned = bool(ticket.request.pinned)
        return self.scheduler.choose(ticket.request, decision, kept)

    def _lease(self, ticket: Ticket, decision: Decision, kept: Sequence[Endpoint]) -> None:
        request, record = ticket.request, ticket.record
        endpoint = self._pick(ticket, decision, kept)
        ticket.lease = Lease(self.pool, endpoint, request, request.now)
        record.endpoint = endpoint.server
        record.rank = endpoint.rank
        record.predicted_cached = ticket.lease.predicted_tokens
        # Binding at the pick keeps a new session's concurrent requests together. A retry binds anew.
        if request.computes:
            binding = Binding(request.label, self.pool.name, request.target, endpoint.engine_name)
            earlier = with_version(ticket.bindings, request.model, endpoint)
            self._sessions.bind(
                ticket.session_key, binding, earlier, ticket.minted, request.now, request.key_name
            )
        for hook in self.on_pick:
            hook(request, endpoint)
        record.scheduling += monotonic() - request.now

    def _find_session(self, ticket: Ticket, now: float) -> None:
        """The session may move while a request waits, so this is asked again at each decision."""
        if not ticket.minted:
            ticket.bindings = self._sessions.bindings(ticket.session_key, now)
            _set_home(ticket.request, _home(ticket.bindings, ticket.request))
            ticket.request.version = session_version(ticket.bindings, ticket.request)
            if ticket.is_first_attempt:
                ticket.record.session_endpoint = ticket.request.session_endpoint


def _may_be_held(request: Request) -> bool:
    return request.computes and request.criticality is not Criticality.CRITICAL


def _waits_for(ticket: Ticket) -> Hashable:
    """Requests that are equal in this have the same candidates."""
    offered = None if isinstance(ticket.offered, Serving) else tuple(ticket.offered)
    request = ticket.request
    # Names that no endpoint lists share one line, or a client could make as many lines as waiters.
    model, pool = request.model, request.pool
    line_name = model if not model or model in pool.models else pool.base_of_adapter(model)
    # Only a rank that exists changes the candidates, which bounds the number of lines.
    named = request.named_rank if request.named_rank in range(MAX_RANKS) else None
    ranks = (request.can_pin_rank_since, named) if request.pool.has_ranks else None
    return line_name, request.version, request.pinned, offered, ticket.avoid, ranks


def _held_for(ticket: Ticket, verdict: Verdict) -> _HeldFor:
    return _HeldFor(_waits_for(ticket), verdict.reason, verdict.home, verdict.is_short)


def _wants_a_place_on(endpoint: Endpoint, waiter: Waiter) -> bool:
    """Room in a cache comes with time instead, so no event concerns those who wait for that."""
    wants = waiter.wants
    if not (isinstance(wants, _HeldFor) and wants.reason is Reason.FAIRNESS):
        return False
    is_wanted = wants.home is None or wants.home.server is endpoint.server
    return is_wanted and endpoint.serves(waiter.request.model)


def _gains_from_release(endpoint: Endpoint, waiter: Waiter) -> bool:
    """An endpoint that has fallen idle takes any request."""
    is_busy = all(engine.load for engine in endpoint.engines)
    return _wants_a_place_on(endpoint, waiter) if is_busy else endpoint.serves(waiter.request.model)


def _set_home(request: Request, engine_name: str) -> None:
    """A session whose rank is gone, or whose client names a rank, still belongs to its server."""
    request.session_endpoint, request.session_rank = engine_name, None
    if "#" in engine_name and engine_name not in request.pool.by_name:
        request.session_endpoint = engine_name.rpartition("#")[0]
        if request.named_rank is None and (rank := request.pool.find_engine(engine_name)):
            request.session_rank = rank.rank


def _home(bindings: list[Binding], request: Request) -> str:
    """Where the session last used this model, or else this pool."""
    in_pool = [binding for binding in bindings if binding.pool == request.pool.name]
    for binding in in_pool:
        if binding.model == request.label:
            return binding.endpoint
    return in_pool[0].endpoint if in_pool else ""
