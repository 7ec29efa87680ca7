"""Takes a request from its pool's candidates to a lease: pre-schedule, admit, filter, score, pick."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial

from llmproxy.admission import aftermath
from llmproxy.admission.candidates import candidates_for, usable, waits_for, with_room, with_slow_start
from llmproxy.admission.contracts import PreSchedule, Ready
from llmproxy.admission.hold.holder import Holder, wants_a_place_on
from llmproxy.admission.hold.policy import HoldPolicy
from llmproxy.admission.line import Waiter
from llmproxy.admission.queue import WaitQueue
from llmproxy.admission.ticket import Ticket
from llmproxy.admission.versions import session_version, with_version
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision, Scheduler
from llmproxy.sessions import Binding, Sessions

_RECHECK = 0.1
_FEW_TOKENS = 4096  # A backlog of prompts up to this size is not worth a word to the hold policy.


class Gate:
    def __init__(
        self,
        pool: Pool,
        queue: WaitQueue,
        sessions: Sessions,
        on_plugin_error: Callable[[object, Exception], None],
    ) -> None:
        self.pool = pool
        self._clock = pool.clock
        self.plugin: PreSchedule = Ready()
        self.scheduler = Scheduler((), (), on_plugin_error)
        self.on_pick: Sequence[Callable[[Request, Endpoint], None]] = ()
        self.policy: HoldPolicy | None = None
        self._queue = queue
        self._holder = Holder(pool, queue, self)
        self._sessions = sessions
        self._on_plugin_error = on_plugin_error
        self._recheck: asyncio.TimerHandle | None = None
        pool.on_capacity.append(self._capacity_changed)

    def set_holding(self, enabled: bool) -> None:
        """A policy that stays on keeps what it has learned."""
        self.policy = (self.policy or HoldPolicy(self.pool)) if enabled else None
        self.pool.is_short_of_cache &= enabled
        self.pool.cache.is_crowded &= enabled

    def scraped(self, endpoint: Endpoint) -> None:
        # No request is held for a prefill server, so its queue and its cache are no reason to hold one.
        if self.policy and decodes(endpoint):
            self.policy.record_scrape(endpoint, self._clock())
            self._queue.advance(self.pool, partial(wants_a_place_on, endpoint))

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
        started = self._clock()
        self._find_session(ticket, started)
        ticket.begin_wait("wake" if self.pool.phase else "plugin", started)
        try:
            ticket.offered = await plugin.candidates(request) or ()
        except Refused:
            raise
        except Exception as error:
            self._on_plugin_error(plugin, error)
            message = "The pre-schedule plugin failed; see the proxy's log."
            raise Refused(500, "plugin_error", message) from None
        finally:
            ticket.note_wait(self._clock() - started)

    async def admit(self, ticket: Ticket) -> Lease:
        """Takes a ticket that has been pre-scheduled, and holds no lease."""
        while True:
            try:
                if (policy := self.policy) and (policy.is_watching or ticket.request.is_background):
                    await self._holder.hold(ticket, policy)
                if ticket.lease is None and not self.try_lease(ticket):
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
        self._pick(ticket, *self._holder.dry_run(ticket, candidates_for(ticket, self._clock())))

    def _may_wait_again(self, ticket: Ticket) -> bool:
        hook = getattr(self.plugin, "may_wait_again", None)
        ticket.request.waited = ticket.waited
        # Nothing was offered if the plugin gave up, or was passed over.
        return bool(hook and ticket.offered and hook(ticket.request))

    # Waiting for room: every candidate is at `max_in_flight`.

    async def _wait_for_room(self, ticket: Ticket) -> None:
        request, started = ticket.request, self._clock()
        timeout = math.inf if request.is_background else self._queue.limits.timeout
        # A request that the filters would shed among these full endpoints is shed now, not after a wait.
        self.narrow(ticket, candidates_for(ticket, started))
        wants = waits_for(ticket)
        ticket.begin_wait("background" if request.is_background else "room", started)
        try:
            admitted = await self._queue.wait(
                request, lambda: None if self.try_lease(ticket) else wants, wants, timeout
            )
        finally:
            ticket.note_wait(self._clock() - started)
        if not admitted:
            raise Refused(429, "queue_timeout", f"No endpoint had room within {timeout:g} s.", retry_after=1)

    def try_lease(self, ticket: Ticket) -> bool:
        """Takes a lease if an endpoint has room. It never awaits, so what it has seen is still true then."""
        now = self._clock()
        candidates = with_room(ticket.request, candidates_for(ticket, now))
        if candidates:
            self.lease(ticket, *self.narrow(ticket, candidates))
        elif self.pool.busy_until > now:
            self.recheck_soon()
        return bool(candidates)

    def recheck_soon(self) -> None:
        """No event tells the queue that a working set has aged, or that an endpoint is no longer busy."""
        if self._recheck is None:
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK, self._recheck_now)

    def _recheck_now(self) -> None:
        self._recheck = None
        self._queue.advance(self.pool, lambda _: False)
        if any(self.pool.held.values()):
            self.recheck_soon()  # They may have been passed over.

    # Scheduling.

    def narrow(self, ticket: Ticket, candidates: Sequence[Endpoint]) -> tuple[Decision, Sequence[Endpoint]]:
        request = ticket.request
        request.now = self._clock()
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

    def lease(self, ticket: Ticket, decision: Decision, kept: Sequence[Endpoint]) -> None:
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
        if self.policy:
            self.policy.users.record(request.key_name, request.criticality, request.now)
        if (policy := self.policy) and (policy.is_engaged or endpoint.prefill.tokens > _FEW_TOKENS):
            policy.record_lease(ticket.lease, request.now)
        for hook in self.on_pick:
            hook(request, endpoint)
        record.scheduling += self._clock() - request.now

    def _find_session(self, ticket: Ticket, now: float) -> None:
        """The session may move while a request waits, so this is asked again at each decision."""
        if not ticket.minted:
            ticket.bindings = self._sessions.bindings(ticket.session_key, now)
            _set_home(ticket.request, _home(ticket.bindings, ticket.request))
            ticket.request.version = session_version(ticket.bindings, ticket.request)
            if ticket.is_first_attempt:
                ticket.record.session_endpoint = ticket.request.session_endpoint


def _gains_from_release(endpoint: Endpoint, waiter: Waiter) -> bool:
    """An endpoint that has fallen idle takes any request."""
    is_busy = all(engine.load for engine in endpoint.engines)
    return wants_a_place_on(endpoint, waiter) if is_busy else endpoint.serves(waiter.request.model)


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
