"""One attempt on one prefill server, and what it says of that server's health."""

import asyncio
from enum import Enum, auto
from time import monotonic

from llmproxy.contract import Outcome

from llmproxy.admission.links import Links
from llmproxy.dispatch.judge import Judge
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.replies.reader import Reader
from llmproxy.relay.deadlines import Patience
from llmproxy.relay.sending import Sender
from llmproxy.relay.split.sinks import PrefillReply
from llmproxy.telemetry.records import Attempt

_BAD_REQUEST = (400, 413, 422)


class Ending(Enum):
    """How a prefill has ended. `Prefill.request_was_served` has the verdict on each."""

    RUNNING = auto()
    REPLIED = auto()  # Its blocks are there to be read.
    CANCELLED = auto()  # The client left, a fallback was due, or the decode leg ended first.
    FAILED = auto()  # The attempt failed as any other may, and was judged as any other is.
    SILENT = auto()  # It timed out, but may only have been waiting for the decode server.
    UNLISTED = auto()  # Its bootstrap server did not name its engine.
    REFUSED = auto()  # It called the request bad.
    EMPTY = auto()  # It answered well, but named no blocks.
    UNSUITABLE = auto()  # Its connector cannot hand this request over.
    UNREAD = auto()  # The decode server failed with its blocks.


class PrefillFailed(Exception):
    """No blocks will come of the prefill. Its `ending` says why."""


class Prefill:
    def __init__(self, lease: Lease, decode: Endpoint, record: Attempt, sender: Sender, links: Links) -> None:
        self.lease = lease
        self.ending = Ending.RUNNING
        self.outcome: Outcome | None = None  # None until something was sent.
        self.problem = ""  # Why no blocks came of it.
        self.replied_at = 0.0
        self.waits_for_decode = False  # If so, its silence may be the decode server's fault.
        self._decode = decode
        self._record = record
        self._sender = sender
        self._links = links
        self._judge = Judge()
        self._was_sent = False
        self._is_served = False

    @property
    def failure_in_words(self) -> str:
        return f"The prefill on {self.lease.endpoint.name} failed: {self.problem}."

    def message(self, body: bytes) -> list[bytes]:
        return self._sender.message(self.lease, body, is_changed=True)

    async def send(self, message: list[bytes], reader: Reader, patience: Patience | None = None) -> Json:
        """Gives the reply, which is empty if it was streamed, or raises `PrefillFailed`."""
        reply = PrefillReply()
        self._was_sent = True
        try:
            # The reply takes as long as a first token does, so it has a stream's time limits.
            outcome = await self._sender.send(self.lease, message, reader, reply, True, patience)
        except asyncio.CancelledError:
            if self.ending is Ending.RUNNING:
                self._client_left()
            raise
        if self.ending is not Ending.RUNNING:
            raise PrefillFailed  # It was given up in the same instant.
        if not outcome.is_success:
            raise self.attempt_failed(outcome)
        now = monotonic()
        self.ending = Ending.REPLIED
        self.outcome = outcome
        self.replied_at = reply.began_at
        self._record.first_token = now - self.lease.started_at
        self.lease.first_token(now)
        self.lease.completed(0)
        self.lease.release()
        if self._is_served:
            self.request_was_served()
        return parse_object(reply.body) or {}

    def attempt_failed(self, outcome: Outcome) -> PrefillFailed:
        self.outcome = outcome
        self._record.failure = outcome.failure or ""
        self.lease.turned_down()
        if outcome.failure is Failure.OVERDUE:
            return self.end(Ending.CANCELLED, outcome.detail)
        if outcome.failure is Failure.TIMEOUT and self.waits_for_decode:
            return self.end(Ending.SILENT, outcome.detail)
        self._judge.judge(self.lease, outcome)
        is_refused = outcome.reported_status in _BAD_REQUEST
        return self.end(Ending.REFUSED if is_refused else Ending.FAILED, _in_words(outcome))

    def end(self, ending: Ending, problem: str) -> PrefillFailed:
        """Gives the exception for a caller that cannot go on."""
        self.ending = ending
        self.problem = problem
        self._record.failure = self._record.failure or ending.name.lower()
        self.release()
        return PrefillFailed(problem)

    def release(self) -> None:
        if not self._was_sent and self.lease in self.lease.endpoint.leases:
            self.lease.turned_down()
        self.lease.release()

    def request_was_served(self) -> None:
        """The request is sound, so what went wrong with it was a server's fault.

        Even a good reply counts only now. Otherwise a server whose blocks nobody can read would look healthy.
        """
        self._is_served = True
        pool, server, now = self.lease.pool, self.lease.endpoint, monotonic()
        match self.ending:
            case Ending.REPLIED if self.outcome:
                self._judge.judge(self.lease, self.outcome)
                self._links.record_read(pool, server, self._decode, now)
            case Ending.FAILED:
                self._judge.convict_suspect()
            case Ending.SILENT if self.outcome:
                self._judge.judge(self.lease, self.outcome)
            case Ending.UNLISTED:
                self._blame(now)
            case Ending.UNREAD if self._links.record_unread(pool, server, self._decode, now):
                self._blame(now)
            case Ending.REFUSED:
                cure = "Start it with the same model and the same limits as the decode servers."
                problem = f"It refuses prefills ({self.problem}) that a decode server then serves. {cure}"
                self._links.record_empty_handed(pool, server, problem, now)
            case Ending.EMPTY:
                problem = "It returns no kv_transfer_params. Start it with --kv-transfer-config."
                self._links.record_empty_handed(pool, server, problem, now)

    def _client_left(self) -> None:
        """Without work counters, only clients that give up show a hung engine."""
        self.outcome = self._sender.abandoned
        if self.outcome and not self.waits_for_decode:
            self._judge.judge(self.lease, self.outcome)
        self.end(Ending.CANCELLED, "the client left")

    def _blame(self, now: float) -> None:
        if not self.lease.predates_trial:
            self.lease.endpoint.health.failed(self.problem, now)
            self.lease.pool.refresh(self.lease.endpoint)


def _in_words(outcome: Outcome) -> str:
    if outcome.failure is Failure.REJECTED:
        return "its reply is too large"
    return outcome.detail or f"status {outcome.reported_status}"
