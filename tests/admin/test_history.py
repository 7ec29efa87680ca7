from llmproxy.admin.history import STEP, History, Tally
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.scheduling.scheduler import Decision
from llmproxy.telemetry.records import AttemptRecord, RequestRecord


class Engine:
    metrics = None

    def __init__(self, url="http://a:1"):
        self.url = url


class Clock:
    def __init__(self, now=1001.0):
        self.now = now

    def __call__(self):
        return self.now

    def end_step(self, *histories):
        self.now += STEP
        for history in histories:
            tally = over_the_wire(history.end_step())
            for other in set(histories) - {history}:
                other.merge(tally)


def ended(status, error="", first_token=None):
    record = RequestRecord("id", "POST", "/")
    record.status, record.error, record.first_token = status, error, first_token
    return record


def streamed_by(engine, seconds, held=0):
    record = ended(200, first_token=held + seconds)
    record.attempts.append(attempt := AttemptRecord(Decision([engine])))
    attempt.decision.chosen = engine
    attempt.first_token = seconds
    return record


def over_the_wire(tally):
    return Tally.model_validate_json(tally.model_dump_json())


def test_cut_replies_are_errors_and_clients_that_leave_are_not():
    history = History(list, clock := Clock())
    for record in (ended(200), ended(499), ended(200, "client_left"), ended(200, "reset"), ended(429)):
        for _ in range(100):
            history.add(record)
    clock.end_step(history)
    (point,) = history.points
    assert (point["requests"], point["errors"]) == (500, 200)
    assert (point["requests_per_s"], point["errors_per_s"]) == (250, 100)


def test_old_requests_age_out_and_the_points_are_bounded():
    history = History(list, clock := Clock())
    for number in range(100):
        history.add(ended(200, first_token=number))
    clock.end_step(history)
    assert (history.points[0]["ttft_p50_s"], history.points[0]["ttft_p95_s"]) == (50, 95)
    for _ in range(200):
        clock.end_step(history)
    assert len(history.points) == 150 and len(history.past()) < 160
    assert (history.points[-1]["ttft_p50_s"], history.points[-1]["requests_per_s"]) == (None, 0)


def test_the_cache_hit_rate_is_recent_and_survives_an_engines_restart():
    engine = Engine()
    history, rates = History(lambda: [engine]), []
    for hits, queries in ((100, 1000), (190, 1100), (5, 10), (5, 20)):
        engine.metrics = EngineMetrics(cache_hits=hits, cache_queries=queries)
        history.end_step()
        rates.append(history.cache_hit_rate(engine))
    assert rates == [0.1, 0.9, 0.5, 0]


def test_an_endpoints_first_token_leaves_out_our_queue_and_needs_three_recent_streams():
    slow, rare = Engine("http://slow:1"), Engine("http://rare:1")
    history = History(list, clock := Clock())
    for engine, seconds in ((slow, 0.3), (slow, 0.404), (slow, 9), (rare, 1), (rare, 1)):
        history.add(streamed_by(engine, seconds, held=20))
    clock.end_step(history)
    assert (history.first_token_p50(slow), history.first_token_p50(rare)) == (0.4, None)
    for _ in range(30):
        clock.end_step(history)
    assert history.first_token_p50(slow) is None


def test_processes_that_share_their_tallies_have_one_history_and_so_has_a_newcomer():
    engine, clock = Engine(), Clock()
    first, second = History(list, clock), History(list, clock)
    for history, seconds in ((first, 1), (second, 2), (second, 3)):
        history.add(streamed_by(engine, seconds))
    clock.end_step(first, second)
    newcomer = History(list, clock)
    newcomer.adopt_past(map(over_the_wire, first.past()))
    assert first.points == second.points == newcomer.points
    assert [(point["requests"], point["ttft_p50_s"]) for point in first.points] == [(3, 2)]
    assert newcomer.first_token_p50(engine) == 2


def test_a_tally_from_a_machine_with_a_wrong_clock_still_counts():
    history = History(list, clock := Clock())
    clock.end_step(history)
    history.merge(Tally(step=7, requests=5))
    assert [point["requests"] for point in history.points] == [5]
