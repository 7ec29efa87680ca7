"""One attempt on one prefill server, and what it says of that server's health."""

from llmproxy.admission.links import Links
from llmproxy.contract import Outcome, PrefillEnding
from llmproxy.dispatch.judge import Judge, blame
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.telemetry.records import AttemptRecord

_JUDGED_AT_ONCE = (PrefillEnding.FAILED, PrefillEnding.REFUSED)
_NEVER_SENT = (PrefillEnding.UNLISTED, PrefillEnding.UNSUITABLE)


class PrefillAttempt:
    def __init__(
        self, lease: Lease, decode: Endpoint, record: AttemptRecord, links: Links, waits_for_decode: bool
    ) -> None:
        self.lease = lease
        self.ending: PrefillEnding | None = None  # None while it runs.
        self.outcome: Outcome | None = None
        self.problem = ""  # Why no blocks came of it.
        self._decode = decode
        self._record = record
        self._links = links
        self._waits_for_decode = waits_for_decode
        self._judge = Judge()

    @property
    def failure_in_words(self) -> str:
        return f"The prefill on {self.lease.endpoint.name} failed: {self.problem}."

    def end(self, ending: PrefillEnding, problem: str, outcome: Outcome | None = None) -> None:
        """A prefill that has replied can end a second time, if nothing comes of its blocks."""
        if self.ending is None:
            self._settle_lease(ending, outcome)
        self.ending, self.problem = ending, problem
        if ending is not PrefillEnding.REPLIED:
            self._record.failure = self._record.failure or ending.name.lower()

    def _settle_lease(self, ending: PrefillEnding, outcome: Outcome | None) -> None:
        lease, now = self.lease, self.lease.pool.clock()
        self.outcome = outcome
        if ending is PrefillEnding.REPLIED or (outcome and outcome.is_success):
            self._record.first_token = now - lease.started_at
            self._judge.first_token(lease, now)
            lease.completed(0)
        elif outcome:
            self._record.failure = outcome.failure or ""
            if ending is not PrefillEnding.CANCELLED or not outcome.heard_at:
                lease.turned_down()
            # Without work counters, only clients that give up show a hung engine.
            if ending in _JUDGED_AT_ONCE or (
                ending is PrefillEnding.CANCELLED and not self._waits_for_decode
            ):
                self._judge.judge(lease, outcome)
        elif ending in _NEVER_SENT:
            lease.turned_down()
        lease.release()

    def request_was_served(self) -> None:
        """The request is sound, so what went wrong with it was a server's fault.

        Even a good reply counts only now. Otherwise a server whose blocks nobody can read would look healthy.
        """
        pool, server, now = self.lease.pool, self.lease.endpoint, self.lease.pool.clock()
        match self.ending:
            case PrefillEnding.REPLIED:
                self._judge.served(self.lease)
                self._links.record_read(pool, server, self._decode, now)
            case PrefillEnding.FAILED:
                self._judge.confirm_server_error()
            case PrefillEnding.SILENT if self.outcome:
                self._judge.judge(self.lease, self.outcome)
            case PrefillEnding.UNLISTED:
                blame(self.lease, self.problem)
            case PrefillEnding.UNREAD if self._links.record_unread(pool, server, self._decode, now):
                blame(self.lease, self.problem)
            case PrefillEnding.REFUSED:
                cure = "Start it with the same model and the same limits as the decode servers."
                problem = f"It refuses prefills ({self.problem}) that a decode server then serves. {cure}"
                self._links.record_empty_handed(pool, server, problem, now)
            case PrefillEnding.EMPTY:
                problem = "It returns no kv_transfer_params. Start it with --kv-transfer-config."
                self._links.record_empty_handed(pool, server, problem, now)
