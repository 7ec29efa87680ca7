"""Every decision on one request, from its arrival to its record."""

from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey
from llmproxy.contract import (
    Arrival,
    Finish,
    Order,
    Outcome,
    PrefillReport,
    Progress,
    Report,
    Result,
    Send,
    ToRelay,
)
from llmproxy.dispatch.amendments import edits_for, lacks_usage
from llmproxy.dispatch.fallbacks import is_unavailable
from llmproxy.dispatch.judge import Judge, private_failure, record_progress
from llmproxy.dispatch.meter import Meter
from llmproxy.dispatch.resolve import NOT_STORED, Resolver
from llmproxy.dispatch.resume import Resume
from llmproxy.dispatch.retries import Retries
from llmproxy.dispatch.services import Services
from llmproxy.dispatch.silence import abort_for
from llmproxy.dispatch.split import Split
from llmproxy.dispatch.targets import attribution, target_of
from llmproxy.fleet.catalog import Resolution
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Route
from llmproxy.sessions import Binding, state_key


class Call:
    """A request as the dispatcher has it. `start` and `next` give orders, or raise `Refused`."""

    def __init__(
        self,
        services: Services,
        resolver: Resolver,
        relay: ToRelay,
        arrival: Arrival,
        route: Route,
        key: ClientKey | None,
        ticket: Ticket,
        session: str,
    ) -> None:
        self._services = services
        self._resolver = resolver
        self._config = resolver.routing.config
        self._relay = relay
        self._number = arrival.number
        self._facts = arrival.facts
        self._route = route
        self._key = key
        self._ticket = ticket
        self._record = ticket.record
        self.reply_headers = f"{self._config.sessions.header}: {session}\r\n"
        self._fallbacks = resolver.fallbacks(ticket.request, arrival.facts, key)
        self._meter = Meter(services.accounts, route, arrival.facts, ticket.request, ticket.record)
        self._judge = Judge()
        if not self._fallbacks:
            self._facts.prompt.blocks = ()  # The request has its own, and these would be held until it ends.
        self._destination = resolver.routing.destinations[ticket.request.pool.name]
        self._lease: Lease | None = None  # That of the last `Send`, until its report has come.
        self._retries: Retries | None = None
        self._split: Split | None = None
        self._resume: Resume | None = None
        self._was_cut = False
        self._response_id = ""

    @property
    def ticket(self) -> Ticket:
        return self._ticket

    async def start(self) -> Order:
        if self._key:
            try:
                await self._meter.reserve(self._key, self._services.catch_up)
            finally:
                self.reply_headers += self._meter.header_lines()
        self._enter_pool()
        return await self._start_attempt()

    async def next(self, report: Report) -> Order:
        lease, outcome = self._lease, report.outcome
        assert lease is not None
        if self._split:
            try:
                if (ending := self._split.after(lease, report)) is None:
                    return self._send(lease)
            except Refused as refusal:
                self._fall_back_or_raise(refusal, is_down=True)
                return await self._start_attempt()
            outcome = ending
        self._learn_from(lease, report._replace(outcome=outcome))
        if report.cut:
            self._was_cut, self._split = True, None
            self._resume = self._resume or Resume(self._destination, self._ticket, self._config, lease)
            taken_over = await self._resume.next_lease(lease, outcome, report.cut)
            return self._send(taken_over) if taken_over else Finish()
        if await self._may_start_over(lease, outcome):
            return await self._start_attempt()
        if replacement := private_failure(lease, outcome):
            raise replacement
        if outcome.status == 404 and outcome.error and not self._destination.settings.is_external:
            # We repeat the engine's words about a response that it lacks, so that we can add the remedy.
            wanted = self._route.stored_response or self._facts.previous_response
            if wanted and wanted in outcome.error.message:
                raise Refused(404, "response_not_found", outcome.error.message)
        return Finish(None if outcome is report.outcome else outcome)

    def close(self, report: Report | None, result: Result) -> None:
        """Releases all that the request holds, and charges what it has used."""
        try:
            self._settle(report, result)
        finally:
            if self._ticket.lease:
                self._ticket.lease.release()
            self._ticket.on_hold = None  # It refers back to the call, which would make a cycle.

    def relay_lost(self) -> None:
        """The attempt that was running will have no report, so it is charged as an abandoned one."""
        if self._lease and not self._resume:
            outcome = Outcome(Failure.CLIENT_LEFT, "", 0, False, False, self._lease.pool.clock(), None, None)
            self._meter.add(self._lease, Reader().reading(), outcome)

    # What the relay tells meanwhile.

    def first_token(self, at: float) -> None:
        lease, record = self._lease, self._record
        if lease and self._route.computes:
            self._judge.first_token(lease, at)
            record.attempts[-1].first_token = at - lease.started_at
            if record.first_token is None:
                record.first_token = at - record.started
            if self._split:
                self._split.request_was_served()

    def stored(self, response_id: str) -> None:
        if self._lease:
            self._response_id = self._record.reply_id = response_id
            self._record_owner(self._lease.endpoint.name)

    def resumed(self) -> None:
        self._was_cut = True
        self._record.resumes += ("resumed",)
        self._record_owner(NOT_STORED)

    def prefilled(self, report: PrefillReport) -> None:
        if self._split and self._lease:
            self._split.prefilled(self._lease, report)

    def progress(self, progress: Progress) -> None:
        split = self._split if progress.is_prefill else None
        if (lease := split.prefill_lease if split else self._lease) is None:
            return
        record_progress(lease, progress)
        is_patient = not progress.can_start_over or not (self._facts.stream if split else progress.streams)
        fallbacks = None if is_patient else self._fallbacks
        if abort := abort_for(
            progress, lease, self._destination.settings.timeouts, self._can_move, fallbacks
        ):
            self._relay.abort(self._number, abort)

    # The steps.

    def _enter_pool(self) -> None:
        ticket, destination = self._ticket, self._destination
        destination.budget.deposit(self._config.retries.budget)
        if self._facts.stream:
            ticket.on_hold = self._tell_of_hold
        self._retries = self._split = None
        if destination.pairing and self._route.computes:
            attempts, obstacle = self._config.retries.attempts, self._facts.split_terms.obstacle
            self._split = Split(destination.pairing, attempts, ticket, self._route.api, obstacle, self._meter)

    async def _start_attempt(self) -> Send:
        """Admits an attempt at the whole reply, in the first pool that takes it."""
        while True:
            is_admitted = False
            try:
                gate = self._destination.gate
                fallbacks, ticket = self._fallbacks, self._ticket
                if self._services.catch_up and gate.has_just_filled(ticket.request):
                    await self._services.catch_up()  # A place may have become free on another worker.
                lease = await (fallbacks.admit(gate, ticket) if fallbacks else gate.enter(ticket))
                is_admitted = True
                if self._split:
                    self._split.begin(lease)
                return self._send(lease)
            except Refused as refusal:
                self._fall_back_or_raise(refusal, is_down=is_admitted)

    def _send(self, lease: Lease) -> Send:
        self._lease = lease
        request, config, fallbacks = self._ticket.request, self._config, self._fallbacks
        prefill = self._split.prefill_order(self._key) if self._split else None
        attempt_headers = content_headers = ""
        if config.expose.endpoint_header and not self._resume:
            attempt_headers, content_headers = attribution(lease, request.model, prefill, fallbacks)
        count = 0
        if self._key and self._may_calibrate and not self._resume:
            count = self._meter.calibrate(self._services.calibration, lease)
        return Send(
            request.pool.name,
            target_of(lease, request, self._key),
            edits_for(config, self._route, self._facts, self._key, request),
            self.reply_headers,
            attempt_headers,
            content_headers,
            prefill,
            count,
            fallbacks is not None and not fallbacks.is_last,
        )

    def _settle(self, report: Report | None, result: Result) -> None:
        lease = self._lease
        if self._split:
            self._split.close(lease, report)
        if lease and report:
            self._learn_from(lease, report)
            if self._retries:
                self._retries.settle(report.outcome)
        if self._was_cut:
            self._meter.take_ending(has_failed=result.error not in ("", Failure.CLIENT_LEFT))
        if result.error == Failure.ABORTED:
            self._record_owner(NOT_STORED)  # Its server would give it out as completed.
        self._meter.settle(self._services.background, self._destination.connector)

    def _learn_from(self, lease: Lease, report: Report) -> None:
        """Meters and judges an attempt, however it has ended."""
        self._lease = None
        record, outcome = self._record, report.outcome
        failure = outcome.failure
        if self._route.computes:
            record.reply_id = report.reading.id
        if self._resume:
            self._meter.add_continuation(outcome, report.reading.tally)
        else:
            self._meter.add(lease, report.reading, outcome)
        if failure:
            record.attempts[-1].failure = failure
            if failure is Failure.CLIENT_LEFT and not report.can_start_over:
                record.error = failure
        # A decode server that still waited for its prefill server is not why the client gave up.
        is_excused = failure is Failure.CLIENT_LEFT and lease.awaits_prefill
        if (failure or self._route.computes) and not is_excused:
            self._judge.judge(lease, outcome)
        if outcome.is_success and self._route.computes:
            usage = record.usage = outcome.usage
            lease.completed(usage.output if usage else 0)
            if usage and self._facts.prompt.plain:
                lease.pool.token_length.observe(self._facts.prompt.size, usage.prompt)
        elif not outcome.has_output and failure is not Failure.CLIENT_LEFT:
            lease.turned_down()
        lease.release()  # This lets the next waiter pick, so the verdict on health comes first.

    async def _may_start_over(self, lease: Lease, outcome: Outcome) -> bool:
        """Until its first token a request is retried, or falls back."""
        retries = self._retries = self._retries or Retries(self._destination, self._ticket, self._config)
        if retries.grant(lease, outcome):
            return True
        if self._fallbacks and self._fall_back(await self._fallbacks.after(lease, outcome)):
            return True
        retries.settle(outcome)
        return False

    def _fall_back_or_raise(self, refusal: Refused, is_down: bool) -> None:
        self._lease = None
        if not (
            self._fallbacks and is_unavailable(refusal) and self._fall_back(self._fallbacks.take(is_down))
        ):
            raise refusal

    def _fall_back(self, fallback: Resolution | None) -> bool:
        if fallback is None:
            return False
        self._ticket.on_hold = None
        self._ticket = self._resolver.redirect(self._ticket, fallback, self._facts, self._key)
        self._destination = self._resolver.routing.destinations[fallback.pool.name]
        self._meter.follow(self._ticket.request)
        self._enter_pool()
        return True

    @property
    def _may_calibrate(self) -> bool:
        metering = self._config.metering
        if metering.exact is not False or not metering.calibrate or self._destination.settings.is_external:
            return False
        return lacks_usage(self._route, self._facts)

    def _can_move(self, progress: Progress) -> bool:
        """Whether the request has somewhere to go if this attempt is given up."""
        if progress.is_prefill:
            return True
        if not (progress.can_start_over or progress.can_resume):
            return False
        may_fall_back = self._fallbacks and progress.can_start_over and self._fallbacks.is_better_elsewhere
        return bool(may_fall_back) or self._destination.gate.has_ready(self._ticket)

    def _tell_of_hold(self) -> None:
        self._relay.held(self._number, self._ticket.request.pool.name, self.reply_headers)

    def _record_owner(self, endpoint: str) -> None:
        if self._response_id:
            request = self._ticket.request
            owner = Binding(request.label, request.pool.name, request.target, endpoint)
            key = state_key(request.key_name, self._response_id)
            self._services.sessions.set_response_owner(key, owner, request.pool.clock(), request.key_name)
