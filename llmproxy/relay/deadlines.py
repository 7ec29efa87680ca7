"""The time limits of an attempt, as far as they depend on nothing but the attempt itself."""

import math
from time import monotonic

from llmproxy.config.schema import Timeouts
from llmproxy.protocol.failure import Failure, ran_out

# A reply that has reported a failure gets this long to end, so that it can still be passed on whole.
_LAST_WORDS = 1.0
_LONGEST_CHECK_INTERVAL = 1.0


class Deadlines:
    def __init__(self, timeouts: Timeouts, streams: bool, may_give_way: bool) -> None:
        """An attempt that `may_give_way` to a fallback is checked at every tick until its first token."""
        self.streams = streams
        self.has_output = False
        self.sent_at = 0.0
        self.paused_at = 0.0  # Since when the client has not been reading, or 0.
        self._timeouts = timeouts
        self._may_give_way = may_give_way
        self._end_by = math.inf

    def expect_end(self) -> None:
        self._end_by = min(self._end_by, monotonic() + _LAST_WORDS)

    def postpone(self, seconds: float, now: float) -> None:
        self.sent_at = min(self.sent_at + seconds, now)
        self._end_by += seconds
        if self.paused_at:
            self.paused_at = min(self.paused_at + seconds, now)

    def expired(self, now: float, heard_at: float) -> tuple[Failure, str] | None:
        if self.paused_at:
            # The silence is the client's doing, so the back end's limits do not apply.
            return (Failure.CLIENT_LEFT, "") if now >= self.paused_at + self._timeouts.reply else None
        if now >= self._end_by:
            return Failure.RESET, "the reply did not end after its error"
        limit, since = self._limit(heard_at)
        seconds: float = getattr(self._timeouts, limit)
        return (Failure.TIMEOUT, ran_out(limit, seconds)) if now >= since + seconds else None

    def next_check(self, now: float, heard_at: float) -> float:
        if self._may_give_way and not self.has_output:
            return now
        limit, since = self._limit(heard_at)
        due = since + float(getattr(self._timeouts, limit))
        # The first token may come meanwhile, and bring a shorter limit with it.
        latest = now + min(self._timeouts.idle, self._timeouts.commit, _LONGEST_CHECK_INTERVAL)
        return min(due if due > now else latest, latest, self._end_by)

    def _limit(self, heard_at: float) -> tuple[str, float]:
        if not self.has_output:
            return "first_token" if self.streams else "reply", self.sent_at
        # A stream's default idle limit depends on whether its engine computes, which the dispatcher knows.
        return "reply" if self.streams and self._timeouts.idle_is_default else "idle", heard_at
