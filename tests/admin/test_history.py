from llmproxy.admin.history import History
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.telemetry.records import RequestRecord


class Engine:
    metrics = None


def ended(status, error="", first_token=None):
    record = RequestRecord("id", "POST", "/")
    record.status, record.error, record.first_token = status, error, first_token
    return record


def test_cut_replies_are_errors_and_clients_that_leave_are_not():
    history = History(list)
    for record in (ended(200), ended(499), ended(200, "client_left"), ended(200, "reset"), ended(429)):
        for _ in range(100):
            history.add(record)
    history.sample()
    point = history.points[-1]
    assert round(point["errors_per_s"] / point["requests_per_s"], 2) == 0.4


def test_old_requests_age_out_and_the_points_are_bounded():
    history = History(list)
    for number in range(100):
        history.add(ended(200, first_token=number))
    history.sample()
    assert (history.points[0]["ttft_p50_s"], history.points[0]["ttft_p95_s"]) == (50, 95)
    for _ in range(200):
        history.sample()
    assert len(history.points) == 150
    assert (history.points[-1]["ttft_p50_s"], history.points[-1]["requests_per_s"]) == (None, 0)


def test_the_cache_hit_rate_is_recent_and_survives_an_engines_restart():
    engine = Engine()
    history, rates = History(lambda: [engine]), []
    for hits, queries in ((100, 1000), (190, 1100), (5, 10), (5, 20)):
        engine.metrics = EngineMetrics(cache_hits=hits, cache_queries=queries)
        history.sample()
        rates.append(history.cache_hit_rate(engine))
    assert rates == [0.1, 0.9, 0.5, 0]
