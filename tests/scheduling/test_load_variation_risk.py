"""The vectors are those of Trimaran's own tests."""

from types import SimpleNamespace

import pytest

from llmproxy.scheduling.scorers.load_variation_risk import combined_score, mu_sigma, resource_score
from tests.support.fleet import gauges as g
from tests.support.fleet import make_pool, make_request, make_scheduler, plugin, scores, winners


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ((100, 10, 40, 36, 1, 1), 57),
        ((0, 10, 40, 36, 1, 2), 0),
        ((100, 10, -40, 36, 1, 2), 65),
        ((100, 10, 200, 36, 1, 2), 20),
        ((100, 10, 40, -36, 1, 2), 75),
        ((100, 10, 40, 120, 1, 2), 25),
        ((100, 10, 40, 36, -1, 1), 75),
        ((100, 10, 40, 36, 1, -1), 57),
        ((100, 10, 40, 36, 1, 0), 75),
        ((100, 0, 75, 0, 1, 1), 63),
        ((100, 10, 40, 100, 1, 0), 25),
        ((100, 10, 40, 36, 1, 2), 45),
    ],
)
def test_one_resource(inputs, expected):
    assert combined_score([resource_score(*inputs)]) == expected


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [
        ((0, 50, 0), None, 75),
        ((0, 100, 0), None, 50),
        ((200, 30, 16), None, 67),
        ((100, 40, 16), (512, 50, 10), 45),
        ((100, 80, 20), (512, 25, 15), 45),
        (None, None, 0),
    ],
)
def test_the_lower_resource_counts(cpu, memory, expected):
    known = [(capacity, *use) for capacity, use in ((1000, cpu), (1024, memory)) if use]
    each = [resource_score(c, demand, mean * c / 100, sd * c / 100, 1, 1) for c, demand, mean, sd in known]
    assert combined_score(each) == expected


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ((1000, 100, 400, 360), (0.5, 0.36)),
        ((0, 0, 0, 0), (0, 0)),
        ((1000, 100, 1400, 300), (1, 0.3)),
        ((1000, 100, 400, 1600), (0.5, 1)),
        ((1000, 0, 1400, 1600), (1, 1)),
        ((1000, 0, -100, 200), (0, 0.2)),
        ((1000, 400, 0, -200), (0.4, 0)),
    ],
)
def test_mu_and_sigma(inputs, expected):
    assert mu_sigma(*inputs) == pytest.approx(expected)


@pytest.fixture
def scrape():
    """`scrape(scorer, endpoint, ...)` shows it one scrape a second."""
    clock = SimpleNamespace(now=0)

    def show(scorer, endpoint, *scrapes):
        for metrics in scrapes:
            clock.now += 1
            endpoint.record_scrape(metrics, clock.now)
            scorer.scraped(endpoint)

    return show


def risk(**parameters):
    return plugin("scorer", "load-variation-risk", **parameters)


def kv(*uses):
    return [g(0, use, kv_tokens=10_000) for use in uses]


@pytest.mark.parametrize(
    ("parameters", "bursty"),
    [({}, 0.62), ({"margin": 2}, 0.44), ({"sensitivity": 2}, 0.5), ({"margin": 0}, 0.8)],
)
def test_of_two_with_one_mean_the_steady_one_scores_higher(scrape, parameters, bursty):
    pool, scorer = make_pool(None, None), risk(**parameters)
    scrape(scorer, pool.by_name["A"], *kv(0.4, 0.4, 0.4, 0.4))
    scrape(scorer, pool.by_name["B"], *kv(0.04, 0.76, 0.76, 0.04))
    assert scores(scorer, pool) == [0.8, bursty]


def test_samples_leave_the_window(scrape):
    pool, scorer = make_pool(None), risk(window="10s")
    scrape(scorer, pool.by_name["A"], *kv(1, *[0.2] * 10))
    assert scores(scorer, pool) == [0.75]
    scrape(scorer, pool.by_name["A"], *kv(0.2))
    assert scores(scorer, pool) == [0.9]


def test_own_demand_and_what_was_sent_since_the_last_scrape_are_added(scrape):
    pool, scorer = make_pool(None), risk()
    scrape(scorer, endpoint := pool.by_name["A"], *kv(0.2))
    demand = {"prompt_tokens": 1500, "max_tokens": 500}
    assert scores(scorer, pool, **demand) == scores(scorer, pool, **demand) == [0.8]
    scorer.picked(make_request(pool, **demand), endpoint)
    assert scores(scorer, pool, **demand) == [0.7]
    scrape(scorer, endpoint, *kv(0.2))
    assert scores(scorer, pool, **demand) == [0.8]


@pytest.mark.parametrize(
    ("cap", "parameters", "kv_use", "expected"),
    [
        (10, {}, 0.2, 0.7),
        (10, {}, 0.8, 0.6),
        (10, {"slots": 20}, None, 0.85),
        (None, {}, 0.2, 0.9),
        (None, {}, None, 0),
    ],
)
def test_slots_come_from_the_cap_or_the_parameter(scrape, cap, parameters, kv_use, expected):
    pool, scorer = make_pool(None, max_in_flight=cap), risk(**parameters)
    scrape(scorer, pool.by_name["A"], g(2, kv_use, running=3))
    assert scores(scorer, pool) == [expected]


def test_no_metrics_ranks_last_but_stays_eligible(scrape):
    pool, scheduler = make_pool(None, None), make_scheduler({"scorers": ["load-variation-risk"]})
    scrape(scheduler.scorers[0].scorer, pool.by_name["B"], *kv(1))
    assert winners(scheduler, pool) == "B"
    pool.by_name["B"].forget_metrics()
    assert winners(scheduler, pool) == "AB"
