"""What admission knows of a request, across all its attempts."""

from collections.abc import Callable, Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.scheduling.request import Request
from llmproxy.scheduling.scheduler import Decision
from llmproxy.sessions import Binding
from llmproxy.telemetry.records import AttemptRecord, RequestRecord

# A stream that kills an engine does so again within a few tokens of where it is resumed. One that runs on for
# this many seconds did not cause the earlier crashes.
_ACQUITTAL = 10.0


class Ticket:
    def __init__(self, request: Request, record: RequestRecord, session_key: bytes, minted: bool) -> None:
        self.request = request
        self.record = record
        self.session_key = session_key
        self.minted = minted  # The client named no session, so the proxy made one up.
        self.bindings: list[Binding] = []  # The session's, as of the last look.
        self.offered: Sequence[Endpoint] = ()  # What the pre-schedule plugin gave.
        self.avoid: tuple[Endpoint, ...] = ()  # Where an attempt has failed.
        # The lease is put here as it is taken, so its owner can release it even if cancelled while queued.
        self.lease: Lease | None = None
        self.broken: tuple[Lease, ...] = ()  # Its attempts that ended as if their engines had died.
        # It starts heartbeats. A wait at the cap gets none, because the first would rule out a 429 for
        # `queue_timeout`.
        self.on_hold: Callable[[], None] | None = None
        self.hold_reason = ""  # Empty unless it is held now.
        self.held_since = 0.0
        self.held_for: dict[str, float] = {}  # Seconds by reason, over all its attempts.
        self.has_arrived = False  # The hold policy has counted it.
        self.waited = 0.0  # Seconds, over all its attempts.
        self.is_first_attempt = True

    @property
    def seconds_held(self) -> float:
        """Its time in the holds that have ended."""
        return sum(self.held_for.values(), 0.0)

    def begin_wait(self, reason: str, now: float) -> None:
        """Lets an operator see the wait while it lasts. `note_wait` ends it."""
        self.record.waits_for = reason
        self.record.waiting_since = now

    def note_wait(self, seconds: float) -> None:
        self.record.waits_for = ""
        self.waited += seconds
        self.record.queued += seconds

    def note_decision(self, decision: Decision) -> None:
        self.is_first_attempt = False
        self.record.attempts.append(AttemptRecord(decision))

    def note_attempt(self, lease: Lease | None) -> None:
        """Takes an attempt that has been judged."""
        if lease and lease.broke:
            self.broken = (lease,) if lease.streamed_for > _ACQUITTAL else (*self.broken, lease)
