"""Filter, score, pick."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.contracts import Filter, Scorer
from llmproxy.scheduling.request import Request

# Sums that differ only by rounding are ties.
_TIE = 1e-9


class WeightedScorer(NamedTuple):
    scorer: Scorer
    weight: float = 1.0


class Decision:
    """Holds what the scheduler computed anyway, so that recording it is free. It holds no prompt."""

    __slots__ = ("candidates", "chosen", "refused_by", "scorers", "scores", "trail")

    def __init__(self, candidates: Sequence[Endpoint]) -> None:
        self.candidates = candidates
        self.trail: list[tuple[object, Sequence[Endpoint]]] = []  # each filter, with what it kept
        self.refused_by: Filter | None = None
        self.scorers: Sequence[WeightedScorer] = ()
        # For each scorer: None if it gave 0 to all, an exception's name if it failed.
        self.scores: list[Sequence[float] | str | None] = []
        self.chosen: Endpoint | None = None


class Scheduler:
    def __init__(
        self,
        filters: Sequence[Filter],
        scorers: Sequence[WeightedScorer],
        on_plugin_error: Callable[[object, Exception], None],
    ) -> None:
        self.filters = filters
        self.scorers = scorers
        self._on_plugin_error = on_plugin_error

    def pick(self, request: Request, decision: Decision) -> Endpoint:
        """Chooses among `decision.candidates`, which is not empty, and fills in the rest of `decision`."""
        return self.choose(request, decision, self.narrow(request, decision))

    def choose(self, request: Request, decision: Decision, candidates: Sequence[Endpoint]) -> Endpoint:
        """Scores the candidates that the filters kept. Ties are broken at random."""
        totals: Sequence[float] | None = None
        decision.scorers = self.scorers
        for scorer, weight in self.scorers:
            try:
                scores = scorer.score(request, candidates)
                if scores is not None:
                    totals = _add(totals, scores, weight, len(candidates))
                decision.scores.append(scores)
            except Exception as error:  # any plugin's fault: routing goes on without it
                self._on_plugin_error(scorer, error)
                decision.scores.append(type(error).__name__)
        if totals is not None:
            good_enough = max(totals) - _TIE
            candidates = [candidates[index] for index, total in enumerate(totals) if total >= good_enough]
        chosen = decision.chosen = candidates[int(random.random() * len(candidates))]
        return chosen

    def narrow(self, request: Request, decision: Decision) -> Sequence[Endpoint]:
        candidates = decision.candidates
        trail = request.trail = decision.trail
        for step in self.filters:
            try:
                kept = step.filter(request, candidates)
                if kept is not candidates and (kept := list(kept)):
                    if not set(kept).issubset(candidates):
                        raise ValueError("it kept an endpoint that was no candidate")
                    candidates = kept
            except Refused as refusal:
                # Background work waits instead. A held request was not shed when it came.
                if not (refusal.code == "shed" and (request.was_held or request.is_background)):
                    decision.refused_by = step
                    raise
            except Exception as error:
                # Unlike a score, a filter may be a rule that the operator relies on, so it is not skipped.
                self._on_plugin_error(step, error)
                decision.refused_by = step
                raise Refused(
                    500, "plugin_error", "A scheduling filter failed; see the proxy's log."
                ) from None
            trail.append((step, candidates))
        return candidates


def _add(
    totals: Sequence[float] | None, scores: Sequence[float], weight: float, count: int
) -> Sequence[float]:
    if len(scores) != count:
        raise ValueError("it must give one score for each candidate")
    for score in scores:
        if not 0.0 <= score <= 1.0:
            raise ValueError("it must give scores from 0 to 1")
    if totals is None:
        return scores if weight == 1 else [score * weight for score in scores]
    return [total + score * weight for total, score in zip(totals, scores, strict=True)]
