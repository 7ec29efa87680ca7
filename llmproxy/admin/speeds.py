"""How quickly each server answers, beside the others that do the same work.

Routing sends a slow server few requests, so its samples are kept for minutes and even one of them counts.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from llmproxy.fleet.prefill import TOKENS_PER_STEP

_RECENT = 60.0
_KEPT_FOR = 300.0
_MOST_SAMPLES = 90  # of one server, model and measure
_ENOUGH = 3
# A server is slow if it takes this many times the usual time, and this many seconds more.
_SLOW_FACTOR = 2
_SLOW_MARGIN = 0.1
_SHORT_REPLY = 16  # The time of a reply with more tokens depends mostly on their number.


class Measure(StrEnum):
    """What was timed. Each time begins at the pick, so it leaves out the gateway's own queue."""

    FIRST_TOKEN = "first_token"  # of a stream
    REPLY = "reply"  # This is a whole reply that is short and not streamed.
    HUNDRED_TOKENS = "100_tokens"  # This is a longer one, scaled to that length.


class Sample(NamedTuple):
    url: str
    model: str
    seconds: float
    tokens: int | None  # This is the length of a whole reply, and None for the first token of a stream.
    uncached: int = 0  # So many of its prompt's tokens had to be computed.

    @property
    def measure(self) -> tuple[Measure, float]:
        """Gives what was timed, and the factor that scales it."""
        if self.tokens is None:
            return Measure.FIRST_TOKEN, 1
        if self.tokens <= _SHORT_REPLY:
            return Measure.REPLY, 1
        return Measure.HUNDRED_TOKENS, 100 / self.tokens


class _Timing(NamedTuple):
    at: float
    value: float
    seconds: float  # Unlike the value, this is not scaled.
    size: float  # This is the work that the value stands for, in prompt tokens.


class Speeds:
    def __init__(self) -> None:
        # The timings are kept by URL, and then by model and measure. The oldest comes first.
        self._timings: dict[str, dict[tuple[str, Measure], deque[_Timing]]] = {}

    def add(self, samples: Iterable[Sample], at: float) -> None:
        for sample in samples:
            measure, scale = sample.measure
            size = sample.uncached + TOKENS_PER_STEP * (sample.tokens or 1)
            series = self._timings.setdefault(sample.url, {})
            if (work := (sample.model, measure)) not in series:
                series[work] = deque(maxlen=_MOST_SAMPLES)
            series[work].append(_Timing(at, sample.seconds * scale, sample.seconds, size * scale))

    def forget_old(self, now: float) -> None:
        for url, series in list(self._timings.items()):
            for work, timings in list(series.items()):
                while timings and timings[0].at < now - _KEPT_FOR:
                    timings.popleft()
                if not timings:
                    del series[work]
            if not series:
                del self._timings[url]

    def first_token_p50(self, url: str, now: float) -> float | None:
        """Gives the median of the last minute's streams, if there were enough."""
        values = [
            value
            for (_, measure), timings in self._timings.get(url, {}).items()
            if measure is Measure.FIRST_TOKEN
            for at, value, _, _ in timings
            if at > now - _RECENT
        ]
        return _median(sorted(values)) if len(values) >= _ENOUGH else None

    def last_answer_at(self, url: str) -> float:
        return max((timings[-1].at for timings in self._timings.get(url, {}).values()), default=-math.inf)

    def longest_reply(self, urls: Iterable[str]) -> float:
        """Gives the time of the longest unstreamed reply that these servers have lately given."""
        return max(
            (
                timing.seconds
                for url in urls
                for (_, measure), timings in self._timings.get(url, {}).items()
                if measure is not Measure.FIRST_TOKEN
                for timing in timings
            ),
            default=0.0,
        )

    def compare(self, urls: Iterable[str], now: float) -> dict[str, dict[str, Any]]:
        """Takes servers of one pool and role. It gives the work at which each is slow, if any.

        Otherwise it gives the commonest work, so that the servers' figures can be read side by side.
        """
        by_work: dict[tuple[str, Measure], dict[str, list[_Timing]]] = {}
        for url in urls:
            for work, timings in self._timings.get(url, {}).items():
                recent = [each for each in timings if each.at > now - _RECENT]
                latest = recent if len(recent) >= _ENOUGH else list(timings)[-_ENOUGH:]
                by_work.setdefault(work, {})[url] = latest
        speeds: dict[str, list[dict[str, Any]]] = {}
        commonest_first = sorted(by_work.items(), key=lambda item: -sum(map(len, item[1].values())))
        for (model, measure), values in commonest_first:
            for url, speed in _compare(values).items():
                speeds.setdefault(url, []).append({"model": model, "measure": measure, **speed})
        return {url: max(own, key=lambda speed: speed["is_slow"]) for url, own in speeds.items()}


def slowness(speed: Mapping[str, Any]) -> tuple[bool, float, float]:
    """Orders speeds. Models differ in their usual times, so the ratio to that counts before the time does."""
    return speed["is_slow"], speed["seconds"] / (speed["usual_s"] or float("inf")), speed["seconds"]


def _compare(timings: Mapping[str, list[_Timing]]) -> dict[str, dict[str, Any]]:
    """Takes each server's timings of the same work. Of two servers, the faster sets the standard."""
    values = {url: sorted([each.value for each in own]) for url, own in timings.items()}
    known = [url for url, own in values.items() if len(own) >= _ENOUGH] or list(values)
    standard = sorted(known, key=lambda url: _median(values[url]))[(len(known) - 1) // 2]
    usual, usual_size = values[standard], _median_size(timings[standard])
    speeds = {}
    for url, own in values.items():
        # A request may be held up by a long prompt before it. So three quarters of a server's times must
        # exceed the usual median, and one or two must exceed the usual worst.
        time, limit = own[len(own) // 4], _median(usual) if len(own) >= _ENOUGH else usual[-1]
        if time >= _SLOW_FACTOR * limit:
            # Sessions can keep all the long prompts on one server, which may take longer in proportion.
            limit *= max(_median_size(timings[url]) / usual_size, 1)
        speeds[url] = {
            "seconds": _median(own),
            "usual_s": _median(usual) if len(values) > 1 else None,
            "samples": len(own),
            "is_slow": len(usual) >= _ENOUGH and time >= max(_SLOW_FACTOR * limit, limit + _SLOW_MARGIN),
        }
    return speeds


def _median_size(timings: Iterable[_Timing]) -> float:
    return _median(sorted(each.size for each in timings))


def _median(ordered: Sequence[float]) -> float:
    return ordered[len(ordered) // 2]
