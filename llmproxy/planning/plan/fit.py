"""Fits a model of the engines to a recording.

Once it is known what was cached, every recorded time is a sum of the engine's costs, and a regression finds
them. So the cache is found first, as the one that explains the recording best. Limits on the batch come last,
by running engines with each on the recorded requests.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from operator import sub
from statistics import median
from typing import NamedTuple

from llmproxy.planning.plan.cache import Caching
from llmproxy.planning.plan.engine import EngineModel, Timing
from llmproxy.planning.plan.regression import Row, error, misfits, predict, solve
from llmproxy.planning.plan.timeline import Timeline
from llmproxy.planning.plan.traffic import NoPlan, Traffic
from llmproxy.planning.plan.workload import Request

# A search tries each candidate on so many requests, of which one engine gives at most half.
_SAMPLE = 4000
_MOST_EQUATIONS = 20_000
_BATCH_TOKENS = (256, 512, 1024, 2048, 4096, 8192, 16384)
_USUAL_BATCH = EngineModel._field_defaults["batch_tokens"]
_USUAL_SEQUENCES = EngineModel._field_defaults["batch_sequences"]
_UNSEEN_SHARES = (0.0, 0.25, 0.5, 0.75)
_UNLIKE = 1.4  # The slowest engine may take this many times as long as the fastest.
_ENOUGH_TO_COMPARE = 30
_SIGNIFICANT = 2.0  # In standard deviations.
# Misfits are negative logarithms of likelihoods, so these are odds of 20 to 1, which are strong evidence.
_STRONG = math.log(20)
_SURELY_WARM = 0.3  # A prompt that saved this share of its prefill was cached.
_WARM_FOR = 600.0  # After this long, nothing that was cached before the recording is taken to come back.


class Fit(NamedTuple):
    engine: EngineModel
    # The engines gave no size, and never evicted what was needed again. So the cache may be any larger.
    cache_is_lower_bound: bool
    # If no limit on the sequences that run at once was given or found, the most that were seen. Otherwise 0.
    sequences_at_least: int
    timelines: list[Timeline]


def fit(traffic: Traffic, cache_size: int, max_sequences: int, on_progress: Callable[[float], None]) -> Fit:
    """A limit is 0 if it is not known. This also sets each request's `warm`. Raises `NoPlan`."""
    by_engine: defaultdict[tuple[int, int | None], list[Request]] = defaultdict(list)
    for request in traffic.requests:
        by_engine[request.line.run, request.line.endpoint].append(request)
    timelines = [Timeline(requests) for requests in by_engine.values()]
    sample = _sample(list(by_engine.values()))
    on_progress(0.1)

    unlimited = Caching(cache_size or math.inf)
    _find_warm_prompts(timelines, _timing(sample, unlimited, _USUAL_BATCH))
    caching, is_lower_bound = _find_caching(sample, cache_size)
    on_progress(0.6)
    peak = max(timeline.cached_by(caching)[1] for timeline in timelines)
    kv_tokens = cache_size or max(caching.tokens or math.inf, peak)
    most_sequences = max(1, *(timeline.most_sequences for timeline in timelines))
    assumed = max(_USUAL_SEQUENCES, 2 * most_sequences)
    engine = EngineModel(_timing(sample, caching, _USUAL_BATCH), caching, kv_tokens, batch_sequences=assumed)
    limit = max_sequences or _find_sequences(timelines, engine, most_sequences)
    engine = _with_best_batch(sample, engine._replace(batch_sequences=limit or assumed))
    on_progress(0.9)
    engine = engine._replace(timing=_timing(timelines, caching, engine.batch_tokens))
    _check_alike(timelines, engine)
    return Fit(engine, is_lower_bound, 0 if limit else most_sequences, timelines)


def _sample(by_engine: Sequence[Sequence[Request]]) -> list[Timeline]:
    sample, room = [], _SAMPLE
    for requests in sorted(by_engine, key=lambda each: -sum(request.is_timed for request in each)):
        if room > 0:
            first = next((index for index, request in enumerate(requests) if request.is_timed), 0)
            sample.append(Timeline(requests[max(first - _SAMPLE // 4, 0) :][: _SAMPLE // 2]))
            room -= len(sample[-1].visits)
    return sample


def _cached(timeline: Timeline, caching: Caching) -> list[int]:
    """What the engine has reported goes before what we work out."""
    return [
        ours if (reported := visit.request.line.cached_tokens) is None else min(reported, visit.prompt)
        for visit, ours in zip(timeline.visits, timeline.cached_by(caching)[0], strict=True)
    ]


def _regress(timelines: Sequence[Timeline], caching: Caching, batch_tokens: int) -> tuple[Timing, float]:
    """Gives the best timing, and its misfit."""
    equations = [each for line in timelines for each in line.equations(_cached(line, caching), batch_tokens)]
    if len(equations) < _ENOUGH_TO_COMPARE:
        raise NoPlan("Too few requests have times that can be explained. Record for longer.")
    rows, seconds = zip(*equations[:: len(equations) // _MOST_EQUATIONS + 1], strict=True)
    costs = solve(rows, seconds, _guess(equations))
    return Timing(*costs), sum(misfits(predict(rows, costs), seconds))


def _guess(equations: Sequence[tuple[Row, float]]) -> Timing:
    """Charges the usual reply wholly to its steps, and the usual wait for a first token to its prompts."""
    work = [(Timing(*row), seconds) for row, seconds in equations]
    steps = [seconds / each.step for each, seconds in work if not each.request]
    tokens = [seconds / each.prefill_token for each, seconds in work if each.request and each.prefill_token]
    return Timing(median(steps or [0.0]), median(tokens or [0.0]), 0.0, 0.0, 0.0)


def _timing(timelines: Sequence[Timeline], caching: Caching, batch_tokens: int) -> Timing:
    timing, _ = _regress(timelines, caching, batch_tokens)
    return timing._replace(step=max(timing.step, 1e-6))  # Time must pass.


def _find_warm_prompts(timelines: Sequence[Timeline], timing: Timing) -> None:
    """A recording begins in the middle of conversations. Their first turns show that by being too fast."""
    began = min(timeline.visits[0].sent for timeline in timelines)
    for timeline in timelines:
        for visit, known in zip(timeline.visits, timeline.cached_by(Caching(math.inf))[0], strict=True):
            if visit.sent > began + _WARM_FOR:
                break
            cached = visit.request.line.cached_tokens
            if cached is None and visit.is_exact and (pace := timing.prefill(1, visit.prompt)):
                wait = visit.first_token - visit.sent
                if wait < timing.prefill(visit.prompt - known, known) * (1 - _SURELY_WARM):
                    cached = int(visit.prompt - max(wait - timing.request - timing.step, 0) / pace)
            if cached and cached > known + max((visit.prompt - known) * _SURELY_WARM, 1024):
                visit.request.warm = min(cached, visit.prompt - 1)


def _find_caching(sample: Sequence[Timeline], reported_size: int) -> tuple[Caching, bool]:
    """Also says whether the size is only a lower bound."""
    reports = [visit.request.line.cached_tokens for timeline in sample for visit in timeline.visits]
    is_reported = sum(each is not None for each in reports) > len(reports) / 2
    prompts = [visit.prompt for timeline in sample for visit in timeline.visits]
    known: dict[tuple[int, ...], float] = {}

    @cache
    def cost(caching: Caching) -> float:
        cached = tuple(each for timeline in sample for each in timeline.cached_by(caching)[0])
        if cached not in known:
            known[cached] = (
                _cache_misfit(prompts, cached, reports)
                if is_reported
                else _regress(sample, caching, _USUAL_BATCH)[1]
            )
        return known[cached]

    def best_habits(tokens: float) -> Caching:
        plain = min((Caching(tokens, False, share) for share in _UNSEEN_SHARES), key=cost)
        return min((plain, plain._replace(reuses_replies=True)), key=cost)

    start = best_habits(reported_size or math.inf)

    def cost_of_size(tokens: float) -> float:
        return cost(start._replace(tokens=tokens))

    smallest = min(max(prompts), reported_size or math.inf)
    most = max(sum(visit.prompt + visit.request.output for visit in each.visits) for each in sample)
    sizes = [smallest * 2**power for power in range(math.ceil(math.log2(max(most / smallest, 1))) + 1)]
    best = min((0, *sizes), key=cost_of_size)
    for factor in (2**0.5, 2**0.25, 2**0.125, 2**0.0625):
        best = min((best, best / factor, best * factor), key=cost_of_size)
    # A difference of less than a few wrong hits, or than the noise of a long recording, proves nothing.
    good_enough = cost_of_size(best) * 1.01 + 10
    if reported_size and cost_of_size(reported_size) <= good_enough:
        return start, False
    if cost_of_size(math.inf) > good_enough:
        return best_habits(best), False
    enough = next(size for size in sizes if cost_of_size(size) <= good_enough)
    for factor in (2**0.5, 2**0.25, 2**0.125):
        enough /= factor if cost_of_size(enough / factor) <= good_enough else 1
    return start._replace(tokens=max(enough, reported_size)), True


def _cache_misfit(prompts: Sequence[int], ours: Sequence[int], reported: Sequence[int | None]) -> float:
    return sum(
        math.log1p(((one - other) / (64 + (prompt - other) / 10)) ** 2)
        for prompt, one, other in zip(prompts, ours, reported, strict=True)
        if other is not None and other <= prompt
    )


def _rerun_misfits(sample: Sequence[Timeline], engine: EngineModel) -> list[float]:
    waits = [
        (wait, visit.first_token - visit.sent)
        for timeline in sample
        for visit, (wait, _) in zip(timeline.visits, timeline.rerun(engine), strict=True)
        if visit.is_exact
    ]
    return misfits([ours for ours, _ in waits], [recorded for _, recorded in waits])


def _find_sequences(timelines: Sequence[Timeline], engine: EngineModel, most_seen: int) -> int:
    """Gives the limit on the sequences that run at once, or 0 if no request is seen to have waited for one.

    A fleet that keeps up seldom reaches its limit, so the only evidence may be one wait on one engine.
    """
    crowded, room = [], _SAMPLE
    for timeline in sorted(timelines, key=lambda each: -each.most_in_flight):
        if room > 0:
            crowded.append(timeline)
            room -= len(timeline.visits)
    unlimited = _rerun_misfits(crowded, engine)

    def evidence(limit: int) -> float:
        gains = list(map(sub, unlimited, _rerun_misfits(crowded, engine._replace(batch_sequences=limit))))
        # The waits that the limit explains worse show how much it may have gained by chance.
        return sum(gains) - _SIGNIFICANT * math.hypot(*(gain for gain in gains if gain < 0))

    weight, best = max((evidence(limit), limit) for limit in range(max(most_seen - 1, 1), most_seen + 2))
    return best if weight > _STRONG else 0


def _with_best_batch(sample: Sequence[Timeline], engine: EngineModel) -> EngineModel:
    """Where the recording does not tell how many tokens a step takes, the number nearest the usual wins."""
    candidates = (
        engine._replace(timing=_timing(sample, engine.caching, tokens), batch_tokens=tokens)
        for tokens in sorted(_BATCH_TOKENS, key=lambda tokens: abs(math.log(tokens / _USUAL_BATCH)))
    )
    return min(candidates, key=lambda each: sum(_rerun_misfits(sample, each)))


def _check_alike(timelines: Sequence[Timeline], engine: EngineModel) -> None:
    slowness = []
    for timeline in timelines:
        equations = list(timeline.equations(_cached(timeline, engine.caching), engine.batch_tokens))
        if len(equations) >= _ENOUGH_TO_COMPARE:
            rows, seconds = zip(*equations, strict=True)
            slowness.append(math.exp(-median(map(error, predict(rows, engine.timing), seconds))))
    if slowness and (ratio := max(slowness) / min(slowness)) > _UNLIKE:
        raise NoPlan(
            f"The servers are not alike: for the same work, one took {ratio:.1f} times as long as another. "
            "Put each kind in a pool of its own, and record again."
        )
