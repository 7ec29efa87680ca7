"""Estimates how many tokens an engine has made for each of its requests, from the engine's counters.

A reply that is not streamed shows nothing until its end. But an engine gives a token to all running
sequences in each step, so it is enough to know the pace of the steps, and who is still in the queue.
On a busy engine a prefill is not told apart, but its steps are few beside the tokens of its prompt.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol

from llmproxy.protocol.engine_metrics import EngineMetrics

# The gauges may not yet count a request that was sent less than this long ago.
_GAUGE_LAG = 0.2
# A long prompt or an image takes longer to reach the queue, so an empty queue is believed only after this.
_LONGEST_GAUGE_LAG = 1.0


class Job(Protocol):
    started_at: float
    sequences: int


class Generated(NamedTuple):
    tokens: float
    is_queued: bool  # The engine had not begun on it at the last scrape.


@dataclass(slots=True)
class _Progress:
    tokens: float = 0.0
    running: int = 0  # How many of its sequences ran at the last scrape.
    may_have_begun: bool = False  # The engine has made some first token since it was sent.
    place: float = math.inf  # At most this many sequences must leave the queue until all of its own have.


class Generation:
    def __init__(self) -> None:
        self.pace: float | None = None  # Tokens a second for each running sequence, when last seen.
        self.detached: set[Job] = set()  # These run on without a lease. Whoever adds one removes it.
        self._progress: dict[Job, _Progress] = {}
        self._last: EngineMetrics | None = None
        self._scraped_at = 0.0
        self._is_stalled = False  # It ran requests between the last two scrapes, and made no token.

    @property
    def is_counted(self) -> bool:
        """Other engines than vLLM count a request's tokens only when it ends."""
        return self._last is not None

    def record_scrape(self, metrics: EngineMetrics, leases: Iterable[Job], now: float) -> None:
        if metrics.engine != "vllm" or metrics.output_tokens is None:
            return
        last, since = self._last, self._scraped_at
        self._last, self._scraped_at = metrics, now
        if last is None or metrics.output_tokens < (last.output_tokens or 0):
            last = EngineMetrics()  # The counters run from the engine's start.
        tokens = metrics.output_tokens - (last.output_tokens or 0)
        first_tokens = max(metrics.first_tokens - last.first_tokens, 0)
        if metrics.output_seconds is not None:
            seconds = metrics.output_seconds - (last.output_seconds or 0)
        else:
            seconds = max(metrics.running, last.running) * (now - since) if since else 0
        if tokens > first_tokens and seconds > 0:
            self.pace = (tokens - first_tokens) / seconds
        self._is_stalled = not tokens and metrics.running > 0 and last.running > 0
        jobs = sorted({*leases, *self.detached}, key=attrgetter("started_at"))
        self._progress = {job: self._progress.get(job) or _Progress() for job in jobs}
        self._find_running(metrics, first_tokens, now)
        self._share_out(tokens, since, now)

    def generated(self, job: Job, prefill_seconds: float, now: float) -> Generated:
        """The time since the last scrape is taken to have passed as the time before it did."""
        has_queue = self._last is not None and self._last.waiting > 0
        progress = self._progress.get(job) or _Progress()
        is_queued = has_queue and not progress.running and not progress.tokens
        if job.started_at > self._scraped_at - _GAUGE_LAG and not progress.running:
            # The gauges have not shown it yet. It runs unless others were waiting.
            progress, is_queued = _Progress(running=0 if has_queue else job.sequences), False
        since = max(self._scraped_at, 0 if progress.tokens else job.started_at + prefill_seconds)
        pace = 0 if self._is_stalled else self.pace or 0
        return Generated(progress.tokens + max(now - since, 0) * pace * progress.running, is_queued)

    def _find_running(self, metrics: EngineMetrics, first_tokens: float, now: float) -> None:
        """The engine serves in the order of arrival, and its queue may also hold others' requests."""
        older, younger = 0, sum(job.sequences for job in self._progress)
        for job, progress in self._progress.items():
            younger -= job.sequences
            if now - job.started_at >= (_GAUGE_LAG if metrics.waiting else _LONGEST_GAUGE_LAG):
                progress.place = min(progress.place - first_tokens, metrics.waiting)
            progress.may_have_begun |= first_tokens > 0 or metrics.output_seconds is None
            if not progress.may_have_begun:
                continue
            waiting = max(min(progress.place, metrics.waiting - younger), 0)
            progress.running = max(int(min(job.sequences - waiting, metrics.running - older)), 0)
            older += progress.running

    def _share_out(self, tokens: float, since: float, now: float) -> None:
        """No sequence gets more than the pace allows, and all together no more than the engine made."""
        seconds = [
            (progress, (now - max(since, job.started_at)) * progress.running)
            for job, progress in self._progress.items()
        ]
        if (total := sum(each for _, each in seconds)) > 0:
            pace = min(self.pace or math.inf, tokens / total)
            for progress, each in seconds:
                progress.tokens += each * pace
