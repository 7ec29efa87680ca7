"""Decides how a request is served in a pool with `split`: in two legs if that is worth it, or else in one.

The request has its lease on the decode server throughout, so nothing queues between the legs. When a prefill
fails, the next `Send` goes to the same decode server, with another prefill server or with none.
"""

from llmproxy.admission.pairing import NotSplit, Pairing
from llmproxy.admission.ticket import Ticket
from llmproxy.config.schema import ClientKey
from llmproxy.contract import Outcome, Prefill, PrefillEnding, PrefillReport, Report
from llmproxy.dispatch.judge import needs_second_opinion
from llmproxy.dispatch.meter import Meter
from llmproxy.dispatch.prefill import PrefillAttempt
from llmproxy.dispatch.targets import target_of
from llmproxy.fleet.lease import Lease
from llmproxy.fleet.roles import bootstrap_port
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.failure import OUTDATED, Failure
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.routes import Api
from llmproxy.protocol.split.connectors import Peer
from llmproxy.telemetry.records import SplitRecord, SplitResult

# After any other ending, another prefill server would most likely do no better.
_WORTH_ANOTHER = (PrefillEnding.FAILED, PrefillEnding.SILENT, PrefillEnding.UNLISTED)
# These count against a prefill server only if the same decode server then serves the request.
_MAY_BE_THE_DECODE_SERVERS = (PrefillEnding.SILENT, PrefillEnding.UNREAD)
_NO_FAILURES = (None, PrefillEnding.REPLIED, PrefillEnding.CANCELLED)


class Split:
    """The prefills of one request in one pool. Where the pool must split and cannot, it raises `Refused`."""

    def __init__(
        self, pairing: Pairing, max_failures: int, ticket: Ticket, api: Api, obstacle: str, meter: Meter
    ) -> None:
        self._pairing = pairing
        self._max_failures = max_failures
        self._ticket = ticket
        self._api = api
        self._obstacle = obstacle
        self._meter = meter
        self._record = SplitRecord(ticket.request.pool.name)
        self._failed: list[PrefillAttempt] = []
        self._current: PrefillAttempt | None = None  # Its blocks are the ones for the decode server to read.
        self._is_served = False

    @property
    def prefill_lease(self) -> Lease | None:
        return self._current.lease if self._current else None

    def prefill_order(self, key: ClientKey | None) -> Prefill | None:
        if (lease := self.prefill_lease) is None:
            return None
        spec = lease.endpoint.spec
        host = f"[{spec.host}]" if ":" in spec.host else spec.host
        peer = Peer(host, bootstrap_port(spec, self._pairing.config), lease.engine.rank)
        return Prefill(target_of(lease, self._ticket.request, key, is_prefill=True), peer)

    def begin(self, decode: Lease) -> None:
        """Chooses the prefill server, if any, for a new decode server."""
        self._record = self._ticket.record.attempts[-1].split = SplitRecord(decode.pool.name)
        self._current = None
        self._failed = [each for each in self._failed if each.ending not in _MAY_BE_THE_DECODE_SERVERS]
        try:
            self._pairing.check(decode, self._obstacle)
            self._pair(decode)
        except NotSplit as cause:
            self._serve_whole(decode, cause)

    def prefilled(self, decode: Lease, report: PrefillReport) -> None:
        if (prefill := self._current) is None:
            return
        prefill.end(*report)
        if report.ending is PrefillEnding.REPLIED:
            decode.awaits_prefill = False
            self._meter.take_prefill(report.outcome.usage if report.outcome else None)
        if self._is_served:
            self.request_was_served()

    def after(self, decode: Lease, report: Report) -> Outcome | None:
        """Gives the outcome to judge the decode server by, or None if it is to be sent the request again."""
        prefill, outcome = self._current, report.outcome
        if prefill is None:
            return outcome
        self._end_with_decode(prefill, outcome)
        if outcome.failure is Failure.OVERDUE and decode.awaits_prefill:
            self._note(SplitResult.CANCELLED, "A fallback was due before the prefill had ended.")
        elif report.can_start_over and outcome.failure:
            try:
                return self._recover(prefill, decode, outcome)
            except NotSplit as cause:
                last = self._failed[-1] if self._failed else None
                if self._pairing.must_split and last and last.outcome and last.ending is PrefillEnding.SILENT:
                    self._note(cause.result, cause.reason)
                    return last.outcome  # No prefill came with this decode server, so another may do better.
                self._serve_whole(decode, cause)
                return None
        return outcome

    def close(self, decode: Lease | None, report: Report | None) -> None:
        """If the blocks never came, the decode server is still cold. The prefill is charged all the same."""
        prefill = self._current
        if prefill and prefill.ending is None:
            is_served = report is not None and report.outcome.is_success
            prefill.end(PrefillEnding.REPLIED if is_served else PrefillEnding.CANCELLED, "the client left")
        if report and report.outcome.is_success:
            self.request_was_served()
        elif prefill and decode and decode.awaits_prefill and (report is None or report.can_start_over):
            self._note(SplitResult.CANCELLED, "The request ended before its prefill did.")
            decode.turned_down()
            if prefill.outcome:
                self._meter.add(prefill.lease, Reader().reading(), prefill.outcome, is_prefill=True)

    def request_was_served(self) -> None:
        """Judges the prefill servers. Call it at a stream's first token, since its end may be far off."""
        self._is_served = True
        if self._current and self._current.ending:
            self._failed.append(self._current)
            self._current = None
        for prefill in self._failed:
            prefill.request_was_served()
        self._failed = []

    def _end_with_decode(self, prefill: PrefillAttempt, decoded: Outcome) -> None:
        """A relay gives up a prefill that is still running when its decode leg has failed."""
        if prefill.ending is not None:
            return
        if decoded.failure is Failure.TIMEOUT and not decoded.has_output:
            # The decode server had nothing to work on, so it is not at fault.
            waits = self._pairing.must_split
            prefill.end(PrefillEnding.SILENT if waits else PrefillEnding.FAILED, decoded.detail, decoded)
        else:
            prefill.end(PrefillEnding.CANCELLED, "the decode leg ended first")

    def _recover(self, prefill: PrefillAttempt, decode: Lease, outcome: Outcome) -> Outcome | None:
        """Deals with a decode leg that failed before its first token. It may raise `NotSplit`."""
        if prefill.ending is PrefillEnding.EXPIRED:
            reason = "The blocks were near the end of split.lease before the decode server had the request."
            raise NotSplit(SplitResult.EXPIRED, reason)
        if prefill.ending not in _NO_FAILURES:
            self._failed.append(prefill)
            self._pair(decode)
            return None
        if not self._pairing.must_split and _may_be_failed_transfer(outcome, self._api):
            prefill.end(PrefillEnding.UNREAD, f"{decode.endpoint.name} could not read its blocks")
            self._failed.append(prefill)
            raise NotSplit(SplitResult.TRANSFER_FAILED, prefill.failure_in_words)
        return outcome

    def _pair(self, decode: Lease) -> None:
        """Leases the next prefill server, or raises `NotSplit`."""
        failed, pairing = self._failed, self._pairing
        if not failed or (len(failed) < self._max_failures and failed[-1].ending in _WORTH_ANOTHER):
            avoid = [each.lease.endpoint for each in failed if not _was_outdated(each)]
            try:
                lease = pairing.lease(self._ticket.request, decode.endpoint, avoid, self._record)
            except NotSplit:
                if not failed:
                    raise
            else:
                self._current = PrefillAttempt(
                    lease, decode.endpoint, self._record.prefills[-1], pairing.links, pairing.must_split
                )
                decode.delegate_prefill()
                return
        last = failed[-1]
        if last.ending is PrefillEnding.UNSUITABLE:
            reason = f"It cannot be handed over from {last.lease.endpoint.name}: {last.problem}."
            raise NotSplit(SplitResult.UNSUPPORTED, reason)
        raise NotSplit(SplitResult.PREFILL_FAILED, last.failure_in_words)

    def _serve_whole(self, decode: Lease, cause: NotSplit) -> None:
        was_delegated, self._current = self._current is not None, None
        self._note(cause.result, cause.reason)
        if self._pairing.must_split:
            decode.turned_down()
            decode.release()
            raise _refusal(cause, self._failed[-1] if self._failed else None)
        if was_delegated:
            decode.reclaim_prefill(self._ticket.request.stream, decode.pool.clock())
        self._meter.take_prefill(None)

    def _note(self, result: SplitResult, reason: str) -> None:
        self._record.result = result
        self._record.reason = reason


def _refusal(cause: NotSplit, last: PrefillAttempt | None) -> Refused:
    """Reasons that name a server are for the operator, and stay in the request's record."""
    if cause.result is SplitResult.UNSUPPORTED:
        message = f"This model's servers need each request split in two, and this one cannot be. {cause}"
        return Refused(400, "cannot_split", message)
    if last and last.outcome and last.ending is PrefillEnding.REFUSED:
        error = last.outcome.error
        message = error.message if error else "The prefill server refused the request."
        return Refused(last.outcome.reported_status, "prefill_refused", message)
    return Refused(503, "no_prefill", "No prefill server can take the request now.", retry_after=2)


def _was_outdated(prefill: PrefillAttempt) -> bool:
    """That says nothing against the server, so it may be tried again."""
    return prefill.outcome is not None and prefill.outcome.failure in OUTDATED


def _may_be_failed_transfer(outcome: Outcome, api: Api) -> bool:
    """vLLM stays healthy when it cannot reach the blocks. It gives a 500, or breaks a Responses stream."""
    is_broken = outcome.failure is Failure.RESET and outcome.status == 200 and not outcome.has_output
    return needs_second_opinion(outcome) or (is_broken and api is Api.RESPONSES)
