"""Makes one attempt at a whole reply in a pool with `split`: in two legs if that is worth it, or else in one.

The request has its lease on the decode server throughout, so nothing queues between the legs. Whatever goes
wrong with a prefill is dealt with here, and the caller gets only the outcome of the last decode leg.
"""

from functools import partial
from time import monotonic

from llmproxy.contract import Outcome

from llmproxy.admission.pairing import NotSplit, Pairing
from llmproxy.admission.ticket import Ticket
from llmproxy.clock import RunningClock
from llmproxy.dispatch.judge import needs_second_opinion
from llmproxy.dispatch.meter import Meter
from llmproxy.dispatch.prefill import Ending, Prefill, PrefillFailed
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import OUTDATED, Failure
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api
from llmproxy.relay.sending import Sender
from llmproxy.relay.split.bodies import Bodies
from llmproxy.relay.split.legs import DecodeSide, order_for
from llmproxy.telemetry.records import SplitRecord, SplitResult

# After any other ending, another prefill server would most likely do no better.
_WORTH_ANOTHER = (Ending.FAILED, Ending.SILENT, Ending.UNLISTED)
# These count against a prefill server only if the same decode server then serves the request.
_MAY_BE_THE_DECODE_SERVERS = (Ending.SILENT, Ending.UNREAD)


class Legs:
    """One request's, in one pool."""

    def __init__(
        self,
        pairing: Pairing,
        max_failures: int,
        ticket: Ticket,
        bodies: Bodies,
        meter: Meter,
        sender: Sender,
        clock: RunningClock,
    ) -> None:
        self.bodies = bodies
        self._pairing = pairing
        self._max_failures = max_failures
        self._ticket = ticket
        self._meter = meter
        self._sender = sender  # It is for the prefill legs alone.
        self._order = order_for(pairing.config, bodies, clock)
        self._failed: list[Prefill] = []
        self._current: Prefill | None = None  # Its blocks are the ones for the decode server to read.

    async def attempt(self, decode: DecodeSide) -> Outcome:
        """Raises `Refused` if the pool must split the request and cannot."""
        request = self._ticket.request
        if not request.computes:
            return await decode.send(None, decode.sink)
        record = self._ticket.record.attempts[-1].split = SplitRecord(request.pool.name)
        self._current = None
        self._failed = [each for each in self._failed if each.ending not in _MAY_BE_THE_DECODE_SERVERS]
        try:
            self._pairing.check(decode.lease, self.bodies.terms.obstacle)
            outcome = await self._split(decode, record)
        except NotSplit as whole:
            record.result = whole.result
            record.reason = whole.reason
            if self._pairing.must_split:
                return self._give_up(decode, whole)
            outcome = await self._whole(decode)
        if outcome.is_success:
            self.request_was_served()
        return outcome

    def request_was_served(self) -> None:
        """Judges the prefill servers. Call it at a stream's first token, since its end may be far off."""
        for prefill in filter(None, (*self._failed, self._current)):
            prefill.request_was_served()
        self._failed = []
        self._current = None

    async def _whole(self, decode: DecodeSide) -> Outcome:
        if self._failed or self._current:
            decode.lease.reclaim_prefill(self.bodies.is_stream, monotonic())
        self._meter.take_prefill(None)
        decode.begin("")
        return await decode.send(None, decode.sink)

    def _give_up(self, decode: DecodeSide, cause: NotSplit) -> Outcome:
        last = self._failed[-1] if self._failed else None
        decode.begin("")
        if last and last.outcome and last.ending is Ending.SILENT:
            return last.outcome  # No prefill came with this decode server, so another may do better.
        decode.lease.turned_down()
        decode.lease.release()
        raise _refusal(cause, last)

    async def _split(self, decode: DecodeSide, record: SplitRecord) -> Outcome:
        """Tries one prefill server after another, until a decode leg has an outcome. Or raises `NotSplit`."""
        while True:
            prefill = self._current = self._next_prefill(decode.lease, record)
            decode.lease.delegate_prefill()
            decode.begin(prefill.lease.endpoint.name)
            on_blocks = partial(self._blocks_are_ready, prefill, decode.lease)
            try:
                outcome = await self._order.run(prefill, decode, on_blocks)
            except PrefillFailed:
                self._current = None
                if prefill.outcome and prefill.outcome.failure is Failure.OVERDUE:
                    _note_cancelled(record, "A fallback was due before the prefill had ended.")
                    return prefill.outcome
                self._failed.append(prefill)
                continue
            except NotSplit:
                raise
            except BaseException:
                self._abandon(prefill, decode, record)
                raise
            can_serve_whole = decode.reply.can_start_over and not self._pairing.must_split
            if outcome.failure is Failure.CLIENT_LEFT:
                self._abandon(prefill, decode, record)
            elif can_serve_whole and _may_be_failed_transfer(outcome, self.bodies.api):
                prefill.end(Ending.UNREAD, f"{decode.lease.endpoint.name} could not read its blocks")
                raise NotSplit(SplitResult.TRANSFER_FAILED, prefill.failure_in_words)
            return outcome

    def _next_prefill(self, decode: Lease, record: SplitRecord) -> Prefill:
        failed, pairing = self._failed, self._pairing
        if not failed or (len(failed) < self._max_failures and failed[-1].ending in _WORTH_ANOTHER):
            avoid = [each.lease.endpoint for each in failed if not _was_outdated(each)]
            try:
                lease = pairing.lease(self._ticket.request, decode.endpoint, avoid, record)
                return Prefill(lease, decode.endpoint, record.prefills[-1], self._sender, pairing.links)
            except NotSplit:
                if not failed:
                    raise
        last = failed[-1]
        if last.ending is Ending.UNSUITABLE:
            reason = f"It cannot be handed over from {last.lease.endpoint.name}: {last.problem}."
            raise NotSplit(SplitResult.UNSUPPORTED, reason)
        raise NotSplit(SplitResult.PREFILL_FAILED, last.failure_in_words)

    def _blocks_are_ready(self, prefill: Prefill, decode: Lease) -> None:
        decode.awaits_prefill = False
        self._meter.take_prefill(prefill.outcome and prefill.outcome.usage)

    def _abandon(self, prefill: Prefill, decode: DecodeSide, record: SplitRecord) -> None:
        """If the blocks never came, the decode server is still cold. The prefill is charged all the same."""
        prefill.release()
        if decode.lease.awaits_prefill and decode.reply.can_start_over:
            _note_cancelled(record, "The request ended before its prefill did.")
            decode.lease.turned_down()
            if prefill.outcome:
                self._meter.add(prefill.lease, Reader(), prefill.outcome, is_prefill=True)


def _refusal(cause: NotSplit, last: Prefill | None) -> Refused:
    """Reasons that name a server are for the operator, and stay in the request's record."""
    if cause.result is SplitResult.UNSUPPORTED:
        message = f"This model's servers need each request split in two, and this one cannot be. {cause}"
        return Refused(400, "cannot_split", message)
    if last and last.outcome and last.ending is Ending.REFUSED:
        error = last.outcome.error
        message = error.message if error else "The prefill server refused the request."
        return Refused(last.outcome.reported_status, "prefill_refused", message)
    return Refused(503, "no_prefill", "No prefill server can take the request now.", retry_after=2)


def _note_cancelled(record: SplitRecord, reason: str) -> None:
    record.result = SplitResult.CANCELLED
    record.reason = reason


def _was_outdated(prefill: Prefill) -> bool:
    """That says nothing against the server, so it may be tried again."""
    return prefill.outcome is not None and prefill.outcome.failure in OUTDATED


def _may_be_failed_transfer(outcome: Outcome, api: Api) -> bool:
    """vLLM stays healthy when it cannot reach the blocks. It gives a 500, or breaks a Responses stream."""
    is_broken = outcome.failure is Failure.RESET and outcome.status == 200 and not outcome.has_output
    return needs_second_opinion(outcome) or (is_broken and api is Api.RESPONSES)
