"""The figures of a replay."""

import math
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import fmean

from pydantic import BaseModel

from llmproxy.planning.replay.client import Reply
from llmproxy.planning.replay.target import Target

# We cannot keep up if more than this share of the requests is sent this many seconds after it was due.
_LATE_SHARE = 0.01
_LATE = 0.1
_GAP_STEPS = 10_000  # Gaps are counted in steps of 0.1 ms, since a long run has too many to keep.
_LENGTH_TOLERANCE = 0.1
_TEMPLATE_TOKENS = 50  # A chat template may add this many to each prompt.


class Times(BaseModel):
    """In seconds."""

    mean: float
    p50: float
    p90: float
    p99: float


class Failures(BaseModel):
    count: int
    example: str


class Report(BaseModel):
    """What `--json` prints. Times and tokens are those of the requests that succeeded."""

    url: str
    models: list[str]
    trace: str
    speed: float
    seconds: float
    requests: int
    errors: int
    errors_by_kind: dict[str, Failures]
    ttft: Times | None
    token_gap: Times | None
    total_time: Times | None
    requests_per_second: float
    input_tokens: int
    output_tokens: int
    input_tokens_per_second: float
    output_tokens_per_second: float
    hit_rate: float | None  # Of the prompts' tokens. It is None if the server does not say.
    late_requests: int
    warnings: list[str]


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else math.nan


def times_of(values: Sequence[float]) -> Times | None:
    if not values:
        return None
    ordered = sorted(values)
    p50, p90, p99 = (percentile(ordered, share) for share in (0.5, 0.9, 0.99))
    return Times(mean=fmean(values), p50=p50, p90=p90, p99=p99)


class Tally:
    """Adds up replies as they end."""

    def __init__(self) -> None:
        self.sent = self.requests = self.errors = self.late = self.shortened = 0
        self.failures: dict[str, Failures] = {}
        self._first_tokens, self._totals = array("d"), array("d")
        self._gaps: Counter[int] = Counter()
        self._input = self._output = self._asked_input = self._asked_output = 0
        self._cached: int | None = None
        self._longest_delay = 0.0

    @property
    def is_behind(self) -> bool:
        return self.late > _LATE_SHARE * self.sent

    def note_sent(self, seconds: float) -> None:
        """Takes the time from when a request was due until it was sent."""
        self.sent += 1
        self.late += seconds > _LATE
        self._longest_delay = max(self._longest_delay, seconds)

    def add(self, reply: Reply, asked_input: int, asked_output: int) -> None:
        self.requests += 1
        if reply.error:
            self.errors += 1
            self.failures.setdefault(reply.error, Failures(count=0, example=reply.message)).count += 1
            return
        self._first_tokens.append(reply.first_token)
        self._totals.append(reply.total)
        self._gaps.update(round((late - early) * _GAP_STEPS) for early, late in pairwise(reply.output_times))
        prompt, output, cached = reply.usage or (asked_input, len(reply.output_times), None)
        self._input += prompt
        self._output += output
        self._asked_input += asked_input
        self._asked_output += asked_output
        if cached is not None:
            self._cached = (self._cached or 0) + cached

    def report(self, target: Target, trace: str, speed: float, seconds: float) -> Report:
        return Report(
            url=target.url,
            models=[model.name for model in target.models],
            trace=trace,
            speed=speed,
            seconds=seconds,
            requests=self.requests,
            errors=self.errors,
            errors_by_kind=self.failures,
            ttft=times_of(self._first_tokens),
            token_gap=_times_of_steps(self._gaps),
            total_time=times_of(self._totals),
            requests_per_second=len(self._totals) / seconds,
            input_tokens=self._input,
            output_tokens=self._output,
            input_tokens_per_second=self._input / seconds,
            output_tokens_per_second=self._output / seconds,
            hit_rate=None if self._cached is None else self._cached / max(self._input, 1),
            late_requests=self.late,
            warnings=self._warnings(),
        )

    def _warnings(self) -> list[str]:
        warnings = []
        if self.is_behind:
            warnings.append(
                f"Replay could not keep up: it sent {self.late} of {self.sent} requests late, by up to "
                f"{self._longest_delay:.1f} s, and may have read replies late. Lower --speed, or free a core."
            )
        if self.errors and self._totals:
            warnings.append("Times leave out the requests that failed, which flatters a server that refuses.")
        if self.shortened:
            warnings.append(
                f"It shortened {self.shortened} of {self.sent} requests to fit the model's context."
            )
        allowed = _LENGTH_TOLERANCE * self._asked_input + _TEMPLATE_TOKENS * len(self._totals)
        if abs(self._input - self._asked_input) > allowed:
            share = self._input / self._asked_input
            warnings.append(f"To this model's tokenizer, prompts had {share:.0%} of their recorded length.")
        if abs(self._output - self._asked_output) > _LENGTH_TOLERANCE * self._asked_output:
            share = self._output / self._asked_output
            warnings.append(
                f"Replies had {share:.0%} of their recorded length. The server decided their end."
            )
        if self._totals and self._cached is None:
            warnings.append("No reply told of cached tokens. vLLM does with --enable-prompt-tokens-details.")
        return warnings


def _times_of_steps(counts: Mapping[int, int]) -> Times | None:
    if not counts:
        return None
    steps = sorted(counts)
    ranks = list(accumulate(counts[step] for step in steps))
    p50, p90, p99 = (steps[bisect_left(ranks, share * ranks[-1])] / _GAP_STEPS for share in (0.5, 0.9, 0.99))
    mean = sum(step * count for step, count in counts.items()) / ranks[-1] / _GAP_STEPS
    return Times(mean=mean, p50=p50, p90=p90, p99=p99)
