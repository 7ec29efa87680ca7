"""Each request's tokens, from the counters of an engine that makes 100 a second for each sequence."""

from dataclasses import dataclass

import pytest

from llmproxy.fleet.generation import Generation
from llmproxy.protocol.engine_metrics import EngineMetrics


@dataclass(eq=False)
class Job:
    started_at: float
    sequences: int = 1


class Engine:
    def __init__(self):
        self.generation, self.now = Generation(), 100.0
        self._tokens = self._seconds = self._first_tokens = 0
        self.second(running=0)

    def second(self, *jobs, running, waiting=0, begun=0, decoding=None):
        seconds = running if decoding is None else decoding
        self.now += 1
        self._seconds += seconds
        self._first_tokens += begun
        self._tokens += 100 * seconds + begun
        counters = {"output_tokens": self._tokens, "output_seconds": self._seconds}
        metrics = EngineMetrics("vllm", waiting, running, first_tokens=self._first_tokens, **counters)
        self.generation.record_scrape(metrics, jobs, self.now)

    def tokens(self, job, later=0, prefill=0):
        return self.generation.generated(job, prefill, self.now + later).tokens


def test_the_time_since_the_last_scrape_counts_at_the_same_pace():
    engine = Engine()
    engine.second(job := Job(engine.now, sequences=2), running=2, begun=2)
    assert engine.tokens(job, later=0.5) == 300


def test_a_request_between_two_scrapes_counts_from_the_end_of_its_prefill():
    engine = Engine()
    engine.second(running=3)
    assert engine.tokens(Job(engine.now + 0.1), later=0.5, prefill=0.1) == pytest.approx(30)


def test_requests_that_came_and_went_do_not_raise_the_count():
    engine = Engine()
    engine.second(job := Job(engine.now), running=1, decoding=5, begun=40)
    assert engine.tokens(job) == 100


def test_an_engine_that_makes_nothing_adds_nothing():
    engine = Engine()
    engine.second(job := Job(engine.now), running=1, begun=1)
    engine.second(job, running=1, decoding=0)
    assert engine.tokens(job, later=0.5) == 100


def test_a_request_that_the_gauges_show_late_is_still_taken_for_queued():
    engine = Engine()
    engine.second(job := Job(engine.now + 0.5), running=4)
    engine.second(job, running=4, waiting=1)
    assert engine.generation.generated(job, 0, engine.now) == (0, True)


def test_a_prefill_beside_others_output_adds_nothing():
    engine = Engine()
    engine.second(job := Job(engine.now), running=5, decoding=4)
    assert engine.tokens(job, later=0.4) == 0


def test_a_request_moves_up_a_queue_that_others_keep_full():
    engine = Engine()
    job = Job(engine.now)
    for _ in range(5):
        engine.second(job, running=4, waiting=10, begun=2)
        assert engine.generation.generated(job, 0, engine.now) == (0, True)
    for _ in range(3):
        engine.second(job, running=4, waiting=10, begun=2)
    assert engine.tokens(job) == 300
