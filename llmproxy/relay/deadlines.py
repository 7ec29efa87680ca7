"""Which time limit applies to an attempt by now, and whether it has run out."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from llmproxy.config.schema import Timeouts
from llmproxy.fleet.health import Health
from llmproxy.protocol.failure import Failure

# A reply that has reported a failure gets this long to end, so that it can still be passed on whole.
_LAST_WORDS = 1.0
_LONGEST_CHECK_INTERVAL = 1.0


class Patience(Protocol):
    @property
    def due_at(self) -> float:
        """A stream that has no token by then gives way to a fallback."""


class Deadlines:
    def __init__(
        self,
        timeouts: Timeouts,
        streams: bool,
        has_somewhere_to_go: Callable[[], bool],
        patience: Patience | None,
    ) -> None:
        self.streams = streams
        self.has_output = False
        self.sent_at = 0.0
        self.paused_at = 0.0  # Since when the client has not been reading, or 0.
        self._timeouts = timeouts
        self._has_somewhere_to_go = has_somewhere_to_go
        self._patience = patience
        self._end_by = math.inf

    def expect_end(self) -> None:
        self._end_by = min(self._end_by, monotonic() + _LAST_WORDS)

    def postpone(self, seconds: float, now: float) -> None:
        self.sent_at = min(self.sent_at + seconds, now)
        self._end_by += seconds
        if self.paused_at:
            self.paused_at = min(self.paused_at + seconds, now)

    def expired(self, now: float, heard_at: float, health: Health) -> tuple[Failure, str] | None:
        timeouts = self._timeouts
        if self.paused_at:
            # The silence is the client's doing, so the back end's limits do not apply.
            return (Failure.CLIENT_LEFT, "") if now >= self.paused_at + timeouts.reply else None
        if now >= self._end_by:
            return Failure.RESET, "the reply did not end after its error"
        # With nowhere to go a request waits on, since a draining server may be at work on its reply.
        if health.has_stopped(now, heard_at) and (self.has_output or self._has_somewhere_to_go()):
            return Failure.RESET, "it has stopped listening and sends nothing"
        if health.is_frozen(now, heard_at) and self._has_somewhere_to_go():
            return Failure.RESET, "it fails its probes and sends nothing"
        if health.is_stuck(now, heard_at, self.has_output) and self._has_somewhere_to_go():
            return Failure.RESET, health.halt or "its engine makes no progress"
        if self.streams and self._patience and not self.has_output and now >= self._patience.due_at:
            return Failure.OVERDUE, "no token came before the fallback's `after`"
        limit, since = self._limit(heard_at)
        if limit == "idle" and self.streams and "idle" not in timeouts.model_fields_set:
            # An engine withholds a tool call until it is whole. So unless the operator has chosen a limit,
            # a stream may be as slow as an unstreamed reply while its engine is seen to compute.
            since = min(max(since, health.progress_at), heard_at + timeouts.reply - timeouts.idle)
            since = max(since, heard_at)
        seconds = getattr(timeouts, limit)
        return (
            (Failure.TIMEOUT, f"timeouts.{limit} ({seconds:g} s) ran out") if now >= since + seconds else None
        )

    def next_check(self, now: float, heard_at: float) -> float:
        limit, since = self._limit(heard_at)
        due = since + float(getattr(self._timeouts, limit))
        # The first token may come meanwhile, and bring a shorter limit with it.
        latest = now + min(self._timeouts.idle, self._timeouts.commit, _LONGEST_CHECK_INTERVAL)
        if self._patience and not self.has_output and (due_at := self._patience.due_at) > now:
            latest = min(latest, due_at)
        return min(due if due > now else latest, latest, self._end_by)

    def _limit(self, heard_at: float) -> tuple[str, float]:
        if self.has_output:
            return "idle", heard_at
        return "first_token" if self.streams else "reply", self.sent_at
