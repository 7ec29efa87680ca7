import math
from collections import Counter
from itertools import permutations
from types import SimpleNamespace

import pytest

from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.contracts import scores_from_costs
from llmproxy.scheduling.scheduler import Decision, Scheduler, WeightedScorer
from tests.support.fleet import make_pool, make_request, winners


def fixed(scores, weight=1):
    return WeightedScorer(SimpleNamespace(score=lambda request, candidates: scores), weight)


def scheduler(*scorers, filters=(), errors=None):
    return Scheduler(filters, scorers, lambda plugin, error: errors.append(error))


def raises(request, candidates):
    raise RuntimeError("broken")


@pytest.fixture
def pool():
    return make_pool(None, None, None)


@pytest.mark.parametrize("scores", list(permutations((0.2, 0.5, 0.9))))
def test_the_highest_wins_wherever_it_stands(pool, scores):
    assert winners(scheduler(fixed(scores)), pool) == "ABC"[scores.index(0.9)]


@pytest.mark.parametrize("scores", list(permutations((0.2, 0.5, 0.9))))
def test_the_highest_wins_when_all_totals_are_below_minus_one(pool, scores):
    assert winners(scheduler(fixed(scores, -10)), pool) == "ABC"[scores.index(0.2)]


def test_the_weighted_sum_decides(pool):
    assert winners(scheduler(fixed([1, 0.8, 0], 3), fixed(None, 9), fixed([0, 0.5, 1], 2)), pool) == "B"


def test_ties_are_drawn_evenly(pool):
    tied = scheduler(fixed([1, 0.5, 1]))
    picks = Counter(tied.pick(make_request(pool), Decision(pool.endpoints)).name for _ in range(2000))
    assert picks.keys() == {"A", "C"} and 900 < picks["A"] < 1100


def test_sums_that_differ_by_rounding_are_ties(pool):
    assert winners(scheduler(fixed([0.1, 0.3, 0]), fixed([0.2, 0, 0])), pool) == "AB"


def test_without_scorers_any_candidate_may_win(pool):
    assert winners(scheduler(), pool) == "ABC"


@pytest.mark.parametrize(
    "faulty",
    [
        WeightedScorer(SimpleNamespace(score=raises)),
        *map(fixed, ([1, 0], [9, 0, 0], [0, 0, -1], [1, math.nan, 0], [math.nan, 1, 0], "abc", 1)),
    ],
)
def test_a_faulty_scorer_is_skipped_and_reported(pool, faulty):
    errors = []
    assert winners(scheduler(fixed([0, 0, 0.1]), faulty, fixed([0, 0.2, 0]), errors=errors), pool) == "B"
    assert len(errors) == 200


@pytest.mark.parametrize("step", [raises, lambda request, candidates: make_pool(None).endpoints])
def test_a_faulty_filter_fails_the_request(pool, step):
    errors = []
    with pytest.raises(Refused) as refusal:
        winners(scheduler(filters=[SimpleNamespace(filter=step)], errors=errors), pool)
    assert (refusal.value.status, len(errors)) == (500, 1)


def test_a_cost_becomes_the_least_cost_over_it():
    assert scores_from_costs([2, 4, 8]) == [1, 0.5, 0.25]
    assert scores_from_costs([0, 0, 3]) == [1, 1, 0]
