"""What one recorded engine did, and what that says of the time which its work takes."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median

from llmproxy.planning.plan.cache import Cache, Caching
from llmproxy.planning.plan.engine import Engine, EngineModel, Job
from llmproxy.planning.plan.regression import Row
from llmproxy.planning.plan.workload import Request

_SAME_STEP = 0.005  # The tokens of one step reach the gateway within so many seconds of each other.


class Visit:
    """A request's time on an engine. Moments are in seconds."""

    __slots__ = ("ended", "first_token", "is_exact", "prompt", "request", "sent")

    def __init__(self, request: Request, usual_wait: float) -> None:
        line = request.line
        self.request = request
        self.prompt = line.input_length
        self.sent = (line.timestamp + line.queued_ms) / 1000
        self.ended = max((line.timestamp + (line.total_ms or 0)) / 1000, self.sent)
        # Any other visit is load, but its times are not to be explained.
        self.is_exact = line.first_token_ms is not None and line.attempts == 1 and line.is_whole
        if line.first_token_ms is None:
            self.first_token = min(self.sent + usual_wait, self.ended)
        else:
            self.first_token = min(max((line.timestamp + line.first_token_ms) / 1000, self.sent), self.ended)


class _Level:
    """A quantity that changes in steps."""

    def __init__(self, changes: Iterable[tuple[float, float]]) -> None:
        ordered = [(0.0, 0.0), *sorted(changes)]
        self._moments = [moment for moment, _ in ordered]
        self.values = list(accumulate(change for _, change in ordered))
        gaps = (later - moment for moment, later in pairwise(self._moments))
        self._areas = [0.0, *accumulate(gap * value for gap, value in zip(gaps, self.values, strict=False))]

    def at(self, moment: float) -> float:
        return self.values[bisect_right(self._moments, moment) - 1]

    def mean(self, start: float, end: float) -> float:
        return max((self._area(end) - self._area(start)) / (end - start), 0.0) if end > start else 0.0

    def _area(self, moment: float) -> float:
        index = bisect_right(self._moments, moment) - 1
        return self._areas[index] + (moment - self._moments[index]) * self.values[index]


class Timeline:
    """Lists of cached tokens that it takes and gives are in the order of `visits`."""

    def __init__(self, requests: Sequence[Request]) -> None:
        waits = [
            each.line.first_token_ms - each.line.queued_ms for each in requests if each.line.first_token_ms
        ]
        usual_wait = max(median(waits), 0) / 1000 if waits else 0.0
        visits = self.visits = sorted((Visit(each, usual_wait) for each in requests), key=_first_token)
        self._sequences = self._while_decoding([visit.request.line.sequences for visit in visits])
        self._context = self._while_decoding(
            [(visit.prompt + visit.request.output / 2) * visit.request.line.sequences for visit in visits]
        )
        self.most_sequences = round(max(self._sequences.values))
        self._in_flight = _Level(change for each in visits for change in ((each.sent, 1), (each.ended, -1)))
        self.most_in_flight = round(max(self._in_flight.values))
        self._events = sorted(
            event
            for index, visit in enumerate(visits)
            for event in ((visit.first_token, False, index), (visit.ended, True, index))
        )
        self._last_cached: tuple[Caching, list[int], int] | None = None
        self._decodes = list(self._find_decodes())
        self._prefills = list(self._find_prefills())

    def cached_by(self, caching: Caching) -> tuple[list[int], int]:
        """Gives the tokens that such a cache would have had for each visit, and the most that were in use."""
        if self._last_cached and self._last_cached[0] == caching:
            return self._last_cached[1:]
        cache, cached, peak = Cache(caching), [0] * len(self.visits), 0
        for _, has_ended, index in self._events:
            request = self.visits[index].request
            output = request.line.output_length
            if has_ended:
                cache.release(request.blocks, output // 2, output)
            else:
                cached[index] = max(cache.acquire(request.blocks, output // 2), request.warm)
                peak = max(peak, cache.used)
        self._last_cached = caching, cached, peak
        return cached, peak

    def equations(self, cached: Sequence[int], batch_tokens: int) -> Iterator[tuple[Row, float]]:
        """Yields amounts of work, in the order of `Timing`'s members, and the seconds that they took."""
        pairs = list(zip(self.visits, cached, strict=True))
        tokens = [0, *accumulate(visit.prompt - hit for visit, hit in pairs)]
        attended = [0, *accumulate((visit.prompt**2 - hit**2) // 2 for visit, hit in pairs)]
        for start, stop, steps, sequences, context, seconds in self._decodes:
            work = tokens[stop] - tokens[start], attended[stop] - attended[start]
            yield (steps, *work, steps * sequences, steps * context, 0, 0), seconds
        for start, stop, least_steps, sequences, context, seconds in self._prefills:
            work = tokens[stop] - tokens[start], attended[stop] - attended[start]
            # A request that finds the engine decoding first waits for the end of a step.
            count = max(math.ceil(work[0] / batch_tokens), least_steps) + min(sequences, 1) / 2
            yield (count, *work, count * sequences, count * context, 1, self.visits[start].prompt), seconds

    def rerun(self, model: EngineModel) -> list[tuple[float, int]]:
        """Sends such an engine the same requests at the same moments, and gives their waits and hits."""
        engine, first_tokens = Engine(model), dict[Job, float]()

        def note(job: Job) -> None:
            first_tokens[job] = engine.due

        jobs = {
            visit: Job(each.blocks, each.output, note, lambda _: None, each.line.sequences, each.warm)
            for visit in self.visits
            for each in (visit.request,)
        }
        arrivals = {visit: visit.sent + model.timing.delay(visit.prompt) for visit in self.visits}
        for visit in sorted(arrivals, key=arrivals.__getitem__):
            while engine.due <= arrivals[visit]:
                engine.advance()
            engine.add(jobs[visit], arrivals[visit])
        while engine.due < math.inf:
            engine.advance()
        return [(first_tokens[job] - visit.sent, job.cached) for visit, job in jobs.items()]

    def _while_decoding(self, amounts: Sequence[float]) -> _Level:
        pairs = zip(self.visits, amounts, strict=True)
        return _Level(
            change
            for visit, amount in pairs
            for change in ((visit.first_token, amount), (visit.ended, -amount))
        )

    def _span(
        self, start: int, stop: int, steps: int, since: float, until: float
    ) -> tuple[int, int, int, float, float, float]:
        """Describes a stretch of time in which the prompts of `visits[start:stop]` were computed."""
        return (
            start,
            stop,
            steps,
            self._sequences.mean(since, until),
            self._context.mean(since, until),
            until - since,
        )

    def _find_decodes(self) -> Iterator[tuple[int, int, int, float, float, float]]:
        """A reply takes a step for each token after its first, and the prompts computed meanwhile."""
        moments = [visit.first_token for visit in self.visits]
        for visit in self.visits:
            if visit.is_exact and (steps := visit.request.output - 1) and visit.ended > visit.first_token:
                slack = min((visit.ended - visit.first_token) / steps / 2, _SAME_STEP)
                start, stop = (
                    bisect_right(moments, each + slack) for each in (visit.first_token, visit.ended)
                )
                yield self._span(start, stop, steps, visit.first_token, visit.ended)

    def _find_prefills(self) -> Iterator[tuple[int, int, int, float, float, float]]:
        """From when a prompt finds none waiting until none waits again, the engine computes just those."""
        visits, in_flight = self.visits, self._in_flight
        earliest = list(accumulate((visit.sent for visit in reversed(visits)), min, initial=math.inf))[::-1]
        start = 0
        for stop, last in enumerate(visits, 1):
            if earliest[stop] < last.first_token:
                continue
            group = visits[start:stop]
            # With more in flight than the engine was ever seen to run, some may have waited for a place.
            if all(
                each.is_exact and in_flight.at(each.sent) <= max(self.most_sequences, 1) for each in group
            ):
                gaps = (b.first_token - a.first_token for a, b in pairwise(group))
                steps = 1 + sum(gap > _SAME_STEP for gap in gaps)
                yield self._span(start, stop, steps, earliest[start], last.first_token)
            start = stop


def _first_token(visit: Visit) -> float:
    return visit.first_token
