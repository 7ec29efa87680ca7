"""Makes a plan: fits the engines, checks that on the recorded fleet, and simulates other fleets."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from llmproxy.planning.plan.figures import Figures, Tally
from llmproxy.planning.plan.fit import Fit, fit
from llmproxy.planning.plan.simulation import Fleet, simulate
from llmproxy.planning.plan.traffic import NoPlan, Traffic, traffic_of
from llmproxy.planning.plan.workload import Request, grown
from llmproxy.planning.trace import Line

OURS, THEIRS = "llmproxy", "least-requests"
MOST_SERVERS = 1000
_MOST_REQUESTS = 5_000_000
_MOST_REFUSED = 0.01
_GARBAGE_THRESHOLD = 100_000  # A plan keeps millions of objects, and the collector would walk them often.
# The plan must foretell the recorded fleet's mean and p90 within these shares, or within so many seconds.
_MEAN_ERROR, _P90_ERROR, _NO_ERROR = 0.25, 0.4, 0.01
# The search for a size ends when twice the servers take less than this share off the p90.
_LEAST_GAIN = 0.05

# It is told what is being done, and the share of that which is done.
OnProgress = Callable[[str, float], None]


class Question(NamedTuple):
    ttft: float  # The target for the 90th percentile, in seconds.
    growth: float = 1.0
    servers: Sequence[int] = ()  # Without any, the least that meet the target are searched for.
    model: int | None = None
    # Unless they are 0, these go before what the recording shows.
    cache_tokens: int = 0
    max_sequences: int = 0

    def is_met_by(self, figures: Figures) -> bool:
        return _keeps_up(figures) and figures.ttft_p90 is not None and figures.ttft_p90 <= self.ttft


class Check(NamedTuple):
    """How well the plan foretells the fleet that was recorded."""

    recorded: Figures
    foretold: Figures

    @property
    def mean_error(self) -> float:
        return _error(self.foretold.ttft_mean, self.recorded.ttft_mean)

    @property
    def p90_error(self) -> float:
        return _error(self.foretold.ttft_p90, self.recorded.ttft_p90)


class Caveat(NamedTuple):
    """The answer holds only if a server can run more requests at once than the recording shows."""

    sequences: int  # The most that it shows.
    servers: int | None  # The fewest that were found to meet the target if that is the limit.


@dataclass
class Plan:
    """It has as much as could be worked out."""

    question: Question
    traffic: Traffic | None = None
    fit: Fit | None = None
    check: Check | None = None
    rows: dict[tuple[int, str], Figures] = field(default_factory=dict)  # By servers and router.
    caveat: Caveat | None = None
    problem: str = ""  # Why there is no number, and what to do.

    def least(self, router: str) -> int | None:
        """Gives the fewest servers that were found to meet the target."""
        met = (
            size for (size, name), row in self.rows.items() if name == router and self.question.is_met_by(row)
        )
        return None if self.problem else min(met, default=None)


def make_plan(trace: Sequence[Line], question: Question, on_progress: OnProgress) -> Plan:
    plan, thresholds = Plan(question), gc.get_threshold()
    gc.set_threshold(_GARBAGE_THRESHOLD)
    try:
        traffic = plan.traffic = traffic_of(trace, question.model)
        cache_size = question.cache_tokens or traffic.cache_size
        on_fitting = partial(on_progress, "Fitting the engines")
        plan.fit = fit(traffic, cache_size, question.max_sequences, on_fitting)
        _Sizer(plan, traffic, plan.fit, on_progress).run()
    except NoPlan as problem:
        plan.problem = str(problem)
    finally:
        gc.set_threshold(*thresholds)
    return plan


class _Sizer:
    """Fills in a plan whose engines have been fitted."""

    def __init__(self, plan: Plan, traffic: Traffic, fit: Fit, on_progress: OnProgress) -> None:
        self._plan = plan
        self._question = plan.question
        self._traffic = traffic
        self._fit = fit
        self._on_progress = on_progress
        self._requests: Sequence[Request] = traffic.requests
        self._results: dict[Fleet, Figures] = {}
        self._recorded_fleet = Fleet(
            traffic.servers,
            fit.engine,
            traffic.cache_size,
            traffic.scheduler,
            traffic.holds,
            traffic.max_in_flight,
        )

    def run(self) -> None:
        question = self._question
        self._check()
        if question.growth != 1:
            self._grow()
        sizes = set(question.servers)
        if not sizes:
            first = min(math.ceil(self._traffic.servers * question.growth), MOST_SERVERS)
            sizes = {size for router in (OURS, THEIRS) for size in self._search(self._fleet(router, first))}
        for size in sorted(sizes):
            for router in (OURS, THEIRS):
                self._plan.rows[size, router] = self._simulate(self._fleet(router, size))
        if self._fit.cache_is_lower_bound:
            self._check_larger_cache()
        if self._fit.sequences_at_least and (least := self._plan.least(OURS)):
            self._check_fewer_sequences(least, self._fit.sequences_at_least)

    def _check(self) -> None:
        traffic = self._traffic
        is_repeatable = traffic.is_repeatable and traffic.servers <= MOST_SERVERS
        foretold = self._simulate(self._recorded_fleet) if is_repeatable else self._rerun()
        check = self._plan.check = Check(traffic.figures(), foretold)
        recorded = check.recorded
        if _is_near(foretold.ttft_mean, recorded.ttft_mean, _MEAN_ERROR) and _is_near(
            foretold.ttft_p90, recorded.ttft_p90, _P90_ERROR
        ):
            return
        raise NoPlan(
            f"The plan is off by {check.mean_error:+z.0%} on the recorded fleet's mean, and by "
            f"{check.p90_error:+z.0%} on its p90. Record again, for longer, while the servers keep up and "
            "get requests from this gateway alone. Pools that split prefill from decode cannot be planned."
        )

    def _rerun(self) -> Figures:
        """Sends each request where it went, for a fleet whose routing cannot be repeated."""
        tally = Tally()
        for timeline in self._fit.timelines:
            for visit, (wait, cached) in zip(timeline.visits, timeline.rerun(self._fit.engine), strict=True):
                request = visit.request
                tally.add(
                    wait + request.line.queued_ms / 1000 if request.is_timed else None, visit.prompt, cached
                )
        return tally.figures()

    def _grow(self) -> None:
        growth = self._question.growth
        if len(self._requests) * growth > _MOST_REQUESTS:
            raise NoPlan(
                f"That growth makes more than {_MOST_REQUESTS:,} requests. Plan from a shorter recording."
            )
        self._on_progress("Adding users", 0.0)
        self._requests = grown(self._requests, growth)
        self._results.clear()

    def _search(self, first: Fleet, too_few: int = 0) -> dict[int, Figures]:
        """Gives the sizes that it tried. It takes steps that grow, and then halves the gap."""
        tried: dict[int, Figures] = {}
        size, enough = first.servers, math.inf
        stride = 0.2
        while enough - too_few > 1 and too_few < MOST_SERVERS:
            figures = tried[size] = self._simulate(first._replace(servers=size))
            if self._question.is_met_by(figures):
                enough = size
            elif enough == math.inf and self._is_hopeless(size, tried):
                break
            else:
                too_few = size
            if enough == math.inf:
                size = min(math.ceil(size * (1 + stride)), MOST_SERVERS)
            elif not too_few:
                size = max(int(size / (1 + stride)), 1)
            else:
                size = (too_few + int(enough)) // 2
            stride = min(2 * stride, 1)
        return tried

    def _is_hopeless(self, size: int, tried: dict[int, Figures]) -> bool:
        smaller = [figures for each, figures in tried.items() if each <= size / 2]
        now = tried[size]
        if not (smaller and _keeps_up(now) and _keeps_up(smaller[-1])):
            return False
        return (now.ttft_p90 or 0) >= (smaller[-1].ttft_p90 or 0) * (1 - _LEAST_GAIN)

    def _check_larger_cache(self) -> None:
        """The number stands only if no larger cache would do with fewer servers."""
        least, engine = self._plan.least(OURS), self._fit.engine
        fewer = [size for size, _ in self._plan.rows if least is None or size < least]
        if not fewer:
            return
        unlimited = engine._replace(caching=engine.caching._replace(tokens=math.inf), kv_tokens=math.inf)
        if self._question.is_met_by(self._simulate(self._fleet(OURS, max(fewer))._replace(engine=unlimited))):
            raise NoPlan(
                "The answer depends on the size of the servers' caches, and they never filled: each holds at "
                f"least {engine.caching.tokens:,.0f} tokens, which the table assumes. Give the size with "
                "--cache-tokens, or record for longer."
            )

    def _check_fewer_sequences(self, least: int, seen: int) -> None:
        """Most engines can run far more than was seen. So the number stands, and gets the worst case too."""
        question = self._question
        fleet = self._fleet(OURS, least)._replace(engine=self._fit.engine._replace(batch_sequences=seen))
        sizes = sorted(size for size in question.servers or self._search(fleet, least - 1) if size >= least)
        met = (size for size in sizes if question.is_met_by(self._simulate(fleet._replace(servers=size))))
        if (servers := next(met, None)) != least:
            self._plan.caveat = Caveat(seen, servers)

    def _fleet(self, router: str, size: int) -> Fleet:
        scheduler = "balanced" if router == OURS else THEIRS
        return self._recorded_fleet._replace(servers=size, scheduler=scheduler, holds=router == OURS)

    def _simulate(self, fleet: Fleet) -> Figures:
        if fleet not in self._results:
            doing = f"Simulating a fleet of {fleet.servers} under {fleet.scheduler}"
            if fleet.engine != self._fit.engine:
                doing += ", with other limits"
            self._on_progress(doing, 0.0)
            self._results[fleet] = simulate(self._requests, fleet, partial(self._on_progress, doing))
        return self._results[fleet]


def _keeps_up(figures: Figures) -> bool:
    return figures.refused <= _MOST_REFUSED and not figures.overloaded


def _error(foretold: float | None, recorded: float | None) -> float:
    return (foretold or 0) / max(recorded or 0, 1e-6) - 1


def _is_near(foretold: float | None, recorded: float | None, share: float) -> bool:
    return abs(_error(foretold, recorded)) <= share or abs((foretold or 0) - (recorded or 0)) <= _NO_ERROR
