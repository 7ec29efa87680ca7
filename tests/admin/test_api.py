import asyncio
import json
import socket

import pytest

from llmproxy.errors import CommandError
from llmproxy.telemetry import records
from tests.support.backend import DONE, event, vllm_metrics
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually

LONG = "a private sentence. " * 500


async def get(running, path):
    reply = await running.admin.get(path)
    assert reply.status == 200, await reply.text()
    return await reply.json()


async def decision_of(running, reply):
    async def ended():
        decision = await get(running, f"/api/decisions/{reply.headers['X-Request-Id']}")
        return decision["status"] and decision

    return await eventually(ended)


async def dry_run(running, body, **options):
    return await (await running.admin.post("/api/explain", json=body, **options)).json()


async def test_endpoints_show_health_load_cache_and_topology(with_admin, backend):
    cache = "vllm:prefix_cache_hits_total 30\nvllm:prefix_cache_queries_total 40\n"
    a, b = await backend("a", metrics=vllm_metrics(2, 3, 0.5, cache)), await backend("b", health=503)
    pool = pool_of(a, b)
    pool["discovery"][0]["endpoints"][0]["labels"] = {"topology.kubernetes.io/zone": "eu-1a"}
    running = await with_admin(pools={"default": pool})
    await eventually(lambda: running.endpoint("a").metrics)
    fleet = await get(running, "/api/endpoints")
    first, second = fleet["endpoints"]
    expected = {"url": a.url, "state": "ready", "waiting": 2, "kv_use": 0.5, "cache_hit_rate": 0.75}
    assert expected.items() <= first.items()
    assert first["attributes"]["zone"] == "eu-1a"
    assert second["state"] == "starting" and "503" in second["reason"]
    assert (fleet["pools"][0]["ready"], fleet["pools"][0]["models"]) == (1, ["m"])


async def test_a_decision_has_filters_scores_and_timings_but_no_prompt(with_admin, backend):
    scheduler = {
        "filters": ["low-queue", {"type": "tests.admin.plugins:AllBut", "name": "c", "token": "hush"}],
        "scorers": [{"type": "prefix-cache", "weight": 3}, "tests.admin.plugins:Broken"],
    }
    busy = await backend("busy", metrics=vllm_metrics(waiting=500))
    others = [await backend(name) for name in "abc"]
    running = await with_admin(busy, *others, pool={"scheduler": scheduler})
    await eventually(lambda: running.endpoint("busy").metrics)
    home = await running.served_by(LONG)
    decision = await decision_of(running, await running.chat(LONG, stream=True))

    assert (decision["endpoint"], decision["status"], decision["retries"]) == (home, 200, 0)
    assert 0 < decision["ttft_s"] <= decision["duration_s"]
    (attempt,) = decision["attempts"]
    assert [step["removed"] for step in attempt["filters"]] == [["busy"], ["c"]]
    assert "waiting" in attempt["filters"][0]["rule"]
    assert [(s["weight"], s["error"]) for s in attempt["scorers"]] == [(3, None), (1, "ZeroDivisionError")]
    winner, loser, removed, _ = attempt["candidates"]
    assert winner["chosen"] and winner["total"] == pytest.approx(3 * winner["scores"][0])
    assert winner["predicted_cached_tokens"] == decision["predicted_cached_tokens"] > 2000
    assert loser["scores"] == [0, None]
    assert (removed["removed_by"], removed["total"]) == ("low-queue", None)
    assert "private" not in json.dumps(decision) and "hush" not in json.dumps(decision)


async def test_a_retry_is_an_attempt_of_its_own(with_admin, backend):
    bad = await backend("bad", script=lambda received: received.reply(status=503))
    good = await backend("good", metrics=vllm_metrics(waiting=3))
    running = await with_admin(bad, good, pool={"scheduler": {"scorers": ["queue-depth"]}})
    await eventually(lambda: running.endpoint("good").metrics)
    decision = await decision_of(running, await running.chat())
    assert [(a["endpoint"], a["failure"]) for a in decision["attempts"]] == [("bad", "busy"), ("good", None)]
    assert decision["retries"] == 1


async def test_a_shed_request_names_the_filter_and_so_does_its_dry_run(with_admin, backend):
    a = await backend(metrics=vllm_metrics(waiting=50))
    running = await with_admin(a, models={"m": {"criticality": "sheddable"}})
    await eventually(lambda: running.endpoint("a").saturated)
    for decision in (await decision_of(running, await running.chat()), await dry_run(running, chat_body())):
        assert (decision["status"], decision["error"], decision["endpoint"]) == (429, "shed", None)
        step = decision["attempts"][0]["filters"][-1]
        assert (step["type"], step["refused"]) == ("shed-when-saturated", True)


async def test_only_the_latest_decisions_are_kept(with_admin, backend, monkeypatch):
    monkeypatch.setattr(records, "RECENT_REQUESTS", 2)
    running = await with_admin(await backend())
    for name in ("old", "a/b?c", ".."):
        await running.chat(headers={"X-Request-Id": name})
    assert [d["id"] for d in (await get(running, "/api/decisions"))["decisions"]] == ["..", "a/b?c"]
    assert (await get(running, "/api/decisions/a%2Fb%3Fc"))["id"] == "a/b?c"
    assert (await get(running, "/api/decisions/?id=.."))["id"] == ".."
    assert (await running.admin.get("/api/decisions/old")).status == 404


async def test_a_dry_run_predicts_for_every_candidate_and_follows_the_session(with_admin, backend):
    running = await with_admin(await backend("a"), await backend("b"))
    home = await running.served_by(LONG, session="s")
    decision = await dry_run(running, chat_body(LONG), headers={"Session-ID": "s"})
    assert (decision["endpoint"], decision["session"], decision["dry_run"]) == (home, "hit", True)
    warm, cold = (c["predicted_cached_tokens"] for c in decision["attempts"][0]["candidates"])
    assert warm > 2000 and cold == 0


async def test_a_dry_run_changes_nothing(with_admin, backend):
    a, b = await backend("a"), await backend("b")
    running = await with_admin(a, b, pool={"scheduler": "round-robin"})
    first = await running.served_by(session="real")
    picks = {
        (await dry_run(running, chat_body(LONG), headers={"Session-ID": "dry"}))["endpoint"] for _ in range(5)
    }
    assert picks == {"a", "b"} - {first}
    assert len(a.requests + b.requests) == len(running.proxy.sessions) == 1
    assert len((await get(running, "/api/decisions"))["decisions"]) == 1
    assert await running.metric("llmproxy_requests_total") == 1
    assert await running.metric("llmproxy_in_flight_requests") == 0
    assert (await dry_run(running, chat_body(LONG)))["predicted_cached_tokens"] == 0
    assert {await running.served_by()} == picks


async def test_a_dry_run_wakes_no_pool(with_admin):
    running = await with_admin(pool={"pre_schedule": "scale-from-zero"}, models={"m": {}})
    await running.until_metric("llmproxy_pool_phase", 1, phase="asleep")
    decision = await dry_run(running, chat_body())
    assert decision["would_queue"] and "asleep" in decision["message"]
    (pool,) = (await get(running, "/api/endpoints"))["pools"]
    assert (pool["phase"], pool["queued"]) == ("asleep", 0)


async def test_a_dry_run_can_stand_in_for_a_client_key_and_another_route(with_admin, backend):
    running = await with_admin(await backend(), auth={"keys": [{"name": "team", "key": "k"}]})
    await running.chat(session="s", headers={"Authorization": "Bearer k"})
    options = {"headers": {"Session-ID": "s"}}
    assert (await dry_run(running, chat_body(), **options))["session"] == "new"
    params = {"key_name": "team", "path": "/v1/completions"}
    decision = await dry_run(running, {"model": "m", "prompt": LONG}, params=params, **options)
    assert decision["session"] == "hit" and decision["estimated_prompt_tokens"] > 2000


async def test_a_dry_run_reads_a_large_body_sent_as_curl_sends_it(with_admin, backend):
    running = await with_admin(await backend())
    headers = {"Content-Type": "application/x-www-form-urlencoded"}

    async def body():
        yield json.dumps(chat_body("x" * 3 * 2**20)).encode()

    reply = await running.admin.post("/api/explain", data=body(), headers=headers, expect100=True)
    assert (await reply.json())["endpoint"] == "a"


@pytest.mark.parametrize(
    ("target", "body", "status", "code"),
    [
        ("/api/explain", "{", 400, "invalid_json"),
        ("/api/explain", '{"model": "nope"}', 404, "model_not_found"),
        ("/api/explain", " " * 5000, 413, "body_too_large"),
        ("/api/explain?path=/sleep", "{}", 400, "unknown_route"),
        ("/api/explain?key_name=x", "{}", 400, "unknown_key_name"),
        ("/api/drain", "", 400, "endpoint_required"),
        ("/api/drain?endpoint=x", "", 404, "endpoint_not_found"),
        ("/api/decisions", "", 405, "method_not_allowed"),
        ("/v1/chat/completions", "{}", 404, "unknown_route"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_bad_input_gets_a_clear_error(with_admin, backend, target, body, status, code):
    running = await with_admin(await backend(), limits={"max_body": 4096})
    reply = await running.admin.post(target, data=body)
    assert (reply.status, (await reply.json())["error"]["code"]) == (status, code)


async def test_draining_lets_streams_finish_and_outlasts_a_reload(with_admin, backend):
    finish = asyncio.Event()

    async def slow(received):
        await received.start_stream()
        await received.send(event())
        await finish.wait()
        await received.send(DONE)
        await received.end_stream()

    a = await backend("a", script=slow)
    running = await with_admin(a, pool={"max_in_flight": 1})
    stream = await running.open_chat(stream=True)
    assert (await dry_run(running, chat_body()))["would_queue"]
    drained = await (await running.admin.post("/api/drain", params={"endpoint": a.url})).json()
    assert (drained["state"], drained["in_flight"]) == ("draining", 1)
    await running.reload(pools={"default": pool_of(a)}, admin={"listen": "127.0.0.1:0"})
    assert (await running.chat()).status == 503
    assert "draining" in (await dry_run(running, chat_body()))["message"]
    finish.set()
    assert (await stream.read()).endswith(DONE)
    await running.admin.post("/api/restore?endpoint=a")
    assert await running.served_by() == "a"


async def test_a_name_in_two_pools_needs_its_pool(with_admin, backend):
    a = await backend()
    running = await with_admin(pools={"one": pool_of(a), "two": pool_of(a)})
    assert (await running.admin.post("/api/drain?endpoint=a")).status == 409
    await running.admin.post("/api/drain?endpoint=a&pool=two")
    assert [e["state"] for e in (await get(running, "/api/endpoints"))["endpoints"]] == ["ready", "draining"]


async def test_metrics_stay_on_the_admin_listener_when_the_gateway_hides_them(with_admin, backend):
    running = await with_admin(await backend(), expose={"metrics": False})
    assert (await running.http.get("/metrics")).status == 404
    assert "llmproxy_ready_endpoints" in await (await running.admin.get("/metrics")).text()


async def test_a_taken_port_is_a_clear_error(with_admin, backend):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CommandError, match="--admin"):
        await with_admin(await backend(), admin={"listen": f"127.0.0.1:{taken.getsockname()[1]}"})


async def test_a_decision_is_found_by_the_id_of_its_completion(with_admin, backend):
    running = await with_admin(pools={"default": pool_of(await backend())})
    await running.chat(headers={"X-Request-Id": "mine"})
    assert (await get(running, "/api/decisions/chatcmpl-mine"))["id"] == "mine"


async def test_a_follow_up_says_that_it_was_pinned(with_admin, backend):
    storing = await backend(script=lambda received: received.reply({"id": "resp_1"}))
    running = await with_admin(pools={"default": pool_of(storing)})
    made = await running.http.post("/v1/responses", json={"model": "m", "input": "Hi"})
    fetched = await running.http.get("/v1/responses/resp_1")
    assert [(await decision_of(running, reply))["pinned"] for reply in (made, fetched)] == [False, True]
