"""Whether an endpoint may be given work, judged from probes and from how its requests end.

starting --probe passes--> ready --failures in a row--> ejected
ejected --back-off over and a probe passes--> ready on trial, one request at a time
trial --a token arrives--> ready, with a share that grows to full over `slow_start`
trial --a failure--> ejected, for twice as long
"""

import math
from enum import StrEnum

from llmproxy.config.schema import Ejection
from llmproxy.fleet.access import Access

_FAILED_PROBES = 2
_FIRST_SHARE = 0.1
_LAST_WORDS = 10.0
# An engine that is pausing may still be finishing its requests, which takes a scrape or two to show.
_PAUSE_SHOWS = 2.0


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    EJECTED = "ejected"
    DRAINING = "draining"
    ASLEEP = "asleep"


class Halt(StrEnum):
    """Why an engine cannot generate, though its server passes probes."""

    PAUSED = "its engine is paused"
    STOPPING = "its engine is shutting down"
    HUNG = "its engine does not answer"


class Health:
    """An endpoint's failures, probes and trials. Whoever records one then lets the pool see the `state`."""

    def __init__(self, rules: Ejection) -> None:
        self.rules = rules
        self.state = State.STARTING
        self.reason = "not probed yet"  # why it is not ready
        self.access = Access()
        self.problems: dict[str, str] = {}  # By topic. Only `fleet.problems` reads and writes them.
        self.halt: Halt | None = None  # While this is set, it gets no trial.
        self.is_doubted = False  # A request gave reason to think it dead, so one failed probe proves it.
        self.on_trial = False
        self.returning = False  # on trial, or not yet back at its full share
        self.progress_at = float("-inf")  # when the engine was last seen to compute, for anyone
        self.stalled_for = 0.0  # seconds in which it had our requests and did not compute
        self.busy_until = 0.0  # it turns requests away: others go first until then
        self.tried_since = 0.0  # when its latest trial began
        self.refusing_since = float("inf")  # when its probes began to find no listener
        self._failing_since = math.inf  # When its probes began to fail.
        self.server_error_at = -math.inf  # When it last answered with a 500.
        self.rejections = 0  # replies in a row that say it does not know our key or the model
        self._failures = self._failed_probes = self._abandoned = 0
        self._silent_since = 0.0
        self._stalled_at = -math.inf  # When it was last found to have stalled.
        self._backoff = 0.0
        self._retry_at = self._returned_at = self._failed_at = 0.0

    @property
    def is_hung(self) -> bool:
        has_stalled = self._stalled_at > max(self.progress_at, self.tried_since)
        return self.halt is Halt.HUNG or has_stalled

    @property
    def is_down(self) -> bool:
        """Whether it failed its last probe, or hangs."""
        return self._failed_probes > 0 or self.is_hung

    def probe_passed(self, now: float) -> None:
        self._failed_probes = 0
        self.is_doubted = False
        self._failing_since = math.inf
        if self.state is State.STARTING:
            self.state, self.reason = State.READY, ""
        elif self.state is State.EJECTED and now >= self._retry_at and not self.halt:
            self._begin_trial(now)

    def probe_failed(self, reason: str, now: float) -> None:
        self._failed_probes += 1
        self._failing_since = min(self._failing_since, now)
        if self.state is State.STARTING:
            self.reason = reason
        elif self._failed_probes >= _FAILED_PROBES or self.is_doubted:
            self.eject(reason, now)

    def note_listener(self, listens: bool, now: float) -> None:
        self.refusing_since = float("inf") if listens else min(self.refusing_since, now)

    def has_stopped(self, now: float, heard_at: float = -math.inf) -> bool:
        """Told to stop, vLLM may close its listener yet leave connections open, and answer none of them.

        A server that drains has no listener either, but it keeps producing.
        """
        return now - max(self.refusing_since, self.progress_at, heard_at) > min(self.rules.stall, _LAST_WORDS)

    def is_frozen(self, now: float, heard_at: float) -> bool:
        """A process that is paused, or a host that has vanished, keeps its connections open."""
        return now - max(self._failing_since, self.progress_at, heard_at) > min(self.rules.stall, _LAST_WORDS)

    def is_stuck(self, now: float, heard_at: float, has_output: bool) -> bool:
        """Whether a request waits for an engine that has halted or stalled.

        A stream that has begun waits out a short pause, since it may not be possible to resume it.
        """
        active_at = max(self.progress_at, heard_at)
        if self.halt is None:
            return active_at < self._stalled_at
        patience = _PAUSE_SHOWS if self.halt is Halt.PAUSED and not has_output else _LAST_WORDS
        return now - active_at > min(self.rules.stall, patience)

    def stalled(self, now: float) -> None:
        if self.state is State.READY:
            self._stalled_at = now
        self.eject(f"no progress for {self.stalled_for:.0f} s", now)

    def progressed(self, now: float) -> None:
        self.progress_at, self.stalled_for = now, 0.0
        if self.on_trial:
            self.on_trial, self._returned_at = False, now

    def succeeded(self, now: float) -> None:
        recovered = self._backoff and not self._failed_probes and now >= self._retry_at
        if recovered and self.state is State.EJECTED and not self.halt:
            self._begin_trial(now)
        self._failures = self.rejections = 0
        self.progressed(now)
        if self._backoff and self.state is State.READY and self.share(now) == 1:
            self._backoff, self.returning = 0.0, False

    def failed(self, reason: str, now: float) -> None:
        self._failures, self._failed_at = self._failures + 1, now
        if self.on_trial or self._failures >= self.rules.failures:
            self.eject(reason, now)

    def record_5xx(self, reason: str, now: float) -> None:
        """A bad request can earn a 500 from a sound engine, so any progress in between resets the count."""
        if self.progress_at > self._failed_at:
            self._failures = 0
        self.failed(reason, now)

    def abandoned(self, since: float, now: float) -> None:
        """A client gave up on a silent request. Without work counters, only that shows a hung engine."""
        if self.progress_at > self._silent_since or not self._abandoned:
            self._abandoned, self._silent_since = 0, since
        if self.progress_at < since:
            self._abandoned += 1
            if self._abandoned >= self.rules.failures and now - self._silent_since > self.rules.stall:
                self.eject(f"no reply for {now - self._silent_since:.0f} s", now)

    def eject(self, reason: str, now: float) -> None:
        if self.state is State.READY:
            self._backoff = min(self._backoff * 2 or self.rules.backoff, self.rules.max_backoff)
            self.state, self.reason, self._retry_at = State.EJECTED, reason, now + self._backoff
            self.on_trial = self.returning = False

    def start_over(self, reason: str) -> None:
        """For an endpoint that was stopped on purpose: one passed probe makes it fully ready."""
        self.state, self.reason = State.STARTING, reason
        self.halt = None
        self.on_trial = self.returning = False
        self._failures, self._backoff, self.stalled_for = 0, 0.0, 0.0

    def share(self, now: float) -> float:
        """The chance that a returning endpoint is among a request's candidates."""
        if not self.returning or not self.rules.slow_start:
            return 1
        if self.on_trial:
            return _FIRST_SHARE
        return min(max((now - self._returned_at) / self.rules.slow_start, _FIRST_SHARE), 1)

    def _begin_trial(self, now: float) -> None:
        self.state, self.reason, self.tried_since = State.READY, "", now
        self._failures, self._abandoned, self.stalled_for = 0, 0, 0.0
        self.on_trial = self.returning = True
