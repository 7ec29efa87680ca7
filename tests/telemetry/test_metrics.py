import asyncio
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from llmproxy.telemetry import counts
from llmproxy.telemetry.metrics import MetricsPage, family
from tests.support.backend import DONE, event, vllm_metrics
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

USAGE = (
    b'data: {"choices": [], "usage": {"prompt_tokens": 2000, "completion_tokens": 7, '
    b'"prompt_tokens_details": {"cached_tokens": 16}}}\n\n'
)


async def label_values(running, label):
    return {sample.labels.get(label) for sample in await running.samples()} - {None}


async def test_requests_timings_tokens_cache_and_sessions_are_counted(proxy, backend):
    a = await backend(script=lambda received: received.stream(event(), USAGE, DONE))
    running = await proxy(a, auth={"keys": [{"name": "team", "key": "k"}]})
    for _ in range(2):
        await running.chat("word " * 1600, stream=True, session="s", headers={"Authorization": "Bearer k"})
    await running.until_metric("llmproxy_requests_total", 2, model="m", endpoint="a", status="200")
    for timing in ("time_to_first_token", "request_duration", "queue_time", "scheduling_time"):
        assert await running.metric(f"llmproxy_{timing}_seconds_bucket", model="m", le="+Inf") == 2
    assert await running.metric("llmproxy_prompt_tokens_total", key="team") == 4000
    assert await running.metric("llmproxy_output_tokens_total", key="team") == 14
    assert await running.metric("llmproxy_reported_cached_tokens_total") == 32
    assert 1500 < await running.metric("llmproxy_predicted_cached_tokens_total") < 2100
    assert await running.metric("llmproxy_session_requests_total", result="hit") == 1
    await eventually(lambda: running.metric("llmproxy_event_loop_lag_seconds_count"))


async def test_retries_moves_and_ejections_are_counted(proxy, backend):
    backends = {name: await backend(name) for name in "ab"}
    running = await proxy(*backends.values(), pool={"ejection": {"failures": 1, "backoff": 60}})
    home = backends[await running.served_by(session="s")]
    home.script = lambda received: received.reply(status=502)
    assert await running.served_by(session="s") != home.name
    await running.until_metric("llmproxy_retries_total", 1, reason="bad_gateway")
    assert await running.metric("llmproxy_session_requests_total", result="moved") == 1
    assert await running.metric("llmproxy_ejections_total", endpoint=home.name) == 1


async def test_scrape_errors_are_counted(proxy, backend):
    running = await proxy(await backend(metrics=500))
    await eventually(lambda: running.metric("llmproxy_scrape_errors_total", endpoint="a"))


async def test_sheds_are_counted(proxy, backend):
    running = await proxy(await backend(metrics=vllm_metrics(50)), models={"m": {"criticality": "sheddable"}})
    await eventually(lambda: running.endpoint("a").saturated)
    await running.chat()
    await running.until_metric("llmproxy_errors_total", 1, code="shed")
    assert await running.metric("llmproxy_requests_total", endpoint="", status="429") == 1


async def test_what_clients_send_never_becomes_a_label(proxy, backend):
    for models in (["m"], 401):  # an endpoint whose list cannot be read is sent any name
        running = await proxy(await backend(models=models))
        for number in range(5):
            await running.chat(model=f"made-up-{number}", session=f"made-up-{number}")
            await running.http.get(f"/made-up-{number}")
        await running.until_metric("llmproxy_requests_total", 10)
        assert "made-up" not in await (await running.http.get("/metrics")).text()


async def test_a_back_end_that_lists_ever_more_models_adds_no_more_series(proxy, backend, monkeypatch):
    monkeypatch.setattr(counts, "_MAX_MODELS", 2)
    running = await proxy(await backend(models=list("vwxyz")))
    for model in "vwxyz":
        await running.chat(model=model)
    await running.until_metric("llmproxy_requests_total", 3, model="(other)")
    assert await label_values(running, "model") == {"v", "w", "(other)"}


async def test_a_removed_endpoints_series_go(proxy, backend):
    a, b = await backend("a"), await backend("b")
    running = await proxy(a)
    await running.chat()
    assert await label_values(running, "endpoint") == {"a"}
    await running.reload(pools={"default": pool_of(b)})

    async def gone():
        return await label_values(running, "endpoint") == {"b"}

    await eventually(gone)


async def test_a_long_page_is_whole_and_lets_other_work_run():
    page = MetricsPage()
    page.sources.append(lambda: [family("counter", "long", "Text.", "n", (([n], n) for n in range(1001)))])
    rendering, turns = asyncio.create_task(page.render()), 0
    while not rendering.done():
        turns += 1
        await asyncio.sleep(0)
    (metric,) = text_string_to_metric_families(rendering.result().decode())
    assert [sample.value for sample in metric.samples] == list(range(1001))
    assert turns > 5


async def test_the_manual_names_every_metric(proxy, backend):
    page = await (await (await proxy(await backend())).http.get("/metrics")).text()
    names = re.findall(r"# TYPE llmproxy_(?!process_)(\w+)", page)
    manual = (Path(__file__).parents[2] / "docs/observability.md").read_text()
    assert names and [name for name in names if f"`{name}`" not in manual] == []
