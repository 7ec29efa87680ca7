"""The verdict is worked out in the gateway, and the API, `status` and `doctor` give the same one."""

import io
import re

import pytest

from llmproxy.admin import history, silence, verdict
from llmproxy.admin.silence import Ages, silent_servers
from llmproxy.admin.speeds import Sample, Speeds
from tests.gateway.wire import hanging
from tests.support.backend import event, vllm_metrics
from tests.support.programs import free_port
from tests.support.proxy import pool_of
from tests.support.waiting import eventually


async def fleet_of(running):
    return await (await running.admin.get("/api/endpoints")).json()


async def until_problem(running, kind, words=""):
    async def found():
        given = (await fleet_of(running))["verdict"]
        problems = [each for each in given["problems"] if each["kind"] == kind and words in each["text"]]
        return problems and (given, problems[0])

    return await eventually(found, what=f"{kind}: {words}")


async def streaming_for_ever(received):
    await received.start_stream()
    await received.send(event())
    await received.hang()


async def test_a_full_pool_says_how_many_wait_in_every_command(
    with_admin, backend, llmproxy, send, monkeypatch
):
    monkeypatch.setattr(verdict, "FULL_AFTER", 0.05)
    monkeypatch.setattr(silence, "SILENT_AFTER", 1000)
    server = await backend(script=streaming_for_ever)
    running = await with_admin(server, pool={"max_in_flight": 2})
    assert (await fleet_of(running))["verdict"]["label"] == "Healthy"
    send(running, 9, stream=True)
    given, _ = await until_problem(running, "full", "7 requests wait, the longest for")
    assert (given["label"], given["load"]["level"], given["load"]["requests"]) == ("Full", "full", 9)
    assert given["load"]["longest_wait_s"] >= 0.05

    _, status = await llmproxy("status", "--admin", running.admin_url)
    assert re.match(r"Verdict +Full\nLoad +9 requests; full; 7 waiting", status)
    assert "The pool default is full: 7 requests wait" in status
    code, report = await llmproxy("doctor", "--admin", running.admin_url)
    assert code == 0 and "Verdict: Full." in report and "The pool default is full: 7 requests wait" in report


async def test_the_doctor_adds_the_verdict_only_if_a_gateway_runs(with_admin, backend, llmproxy):
    server = await backend()
    running = await with_admin(server, admin={"key": "k"})
    for admin, words in (
        ((running.admin_url, "--admin-key", "k"), "ok +running gateway: Verdict: Healthy"),
        ((running.admin_url,), "warning +running gateway: Its verdict is not known: .* needs the admin key"),
        ((f"127.0.0.1:{free_port()}",), "ok +running gateway: None answers"),
    ):
        code, report = await llmproxy(
            "doctor", "--backend", server.url, "--data-dir", "none", "--admin", *admin
        )
        assert code == 0 and re.search(words, report), report


async def test_requests_that_wait_in_the_engines_make_a_pool_full_too(with_admin, backend, send, monkeypatch):
    monkeypatch.setattr(verdict, "FULL_AFTER", 0.05)
    monkeypatch.setattr(silence, "SILENT_AFTER", 1000)
    server = await backend(script=hanging, metrics=vllm_metrics(running=2, waiting=1))
    running = await with_admin(server, pool={"hold": {"enabled": False}})
    send(running, 3)
    await until_problem(running, "full", "1 request waits, the longest for")


async def test_neither_background_work_nor_one_busy_server_of_two_is_a_full_pool(
    with_admin, backend, send, monkeypatch
):
    monkeypatch.setattr(verdict, "FULL_AFTER", 1e-6)
    pools = {
        "default": pool_of(await backend(script=streaming_for_ever), max_in_flight=1),
        "other": pool_of(
            await backend("busy", models=["n"], metrics=vllm_metrics(waiting=500)),
            await backend("idle", models=["n"]),
        ),
    }
    running = await with_admin(pools=pools)
    stream = await running.open_chat(stream=True)
    send(running, 2, service_tier="flex")

    async def both_wait():
        given = (await fleet_of(running))["verdict"]
        return (given["load"]["waiting_as_background"], given["load"]["waiting"]) == (2, 500) and given

    assert (await eventually(both_wait))["load"]["level"] == "some wait"
    stream.close()


async def test_a_server_that_never_answers_counts(with_admin, backend, send, monkeypatch):
    monkeypatch.setattr(silence, "SILENT_AFTER", 0.05)
    running = await with_admin(await backend("mute", script=hanging))
    assert (await fleet_of(running))["endpoints"][0]["oldest_request_s"] is None
    send(running)
    given, problem = await until_problem(running, "silent", "does not answer")
    assert (given["label"], given["slowest"]["name"]) == ("Needs attention", "mute")
    assert problem["endpoints"] == ["mute"]
    assert (await fleet_of(running))["endpoints"][0]["oldest_request_s"] >= 0.05


async def test_a_server_that_works_only_for_others_is_silent(with_admin, backend, send, monkeypatch):
    monkeypatch.setattr(silence, "SILENT_AFTER", 1000)
    monkeypatch.setattr(silence, "STREAM_UNANSWERED_AFTER", 0.05)
    pools = {
        "default": pool_of(await backend("talks", script=streaming_for_ever)),
        "other": pool_of(await backend("mute", script=hanging, models=["n"])),
    }
    running = await with_admin(pools=pools)
    stream = await running.open_chat(stream=True)
    send(running, model="n", stream=True)

    async def silent():
        return [each["name"] for each in (await fleet_of(running))["endpoints"] if each["is_silent"]] == [
            "mute"
        ]

    await eventually(silent)
    stream.close()


async def test_a_providers_long_reply_is_no_silence(with_admin, backend, send, monkeypatch):
    monkeypatch.setattr(silence, "SILENT_AFTER", 1e-6)
    server = await backend(script=hanging)
    running = await with_admin(server, pool={"external": True}, models={"m": {"pool": "default"}})
    send(running)
    await eventually(lambda: server.requests)
    [endpoint] = (await fleet_of(running))["endpoints"]
    assert endpoint["oldest_request_s"] > 0 and not endpoint["is_silent"]


def is_silent(seconds, requests=1, replies=(), waiting=0, **ages):
    """The server `a` computes, but never answers us. A reply is a server, its age and its time."""
    speeds = Speeds()
    for name, ago, took in replies:
        speeds.add([Sample(name, "m", took, 50)], at=-ago)
    pool = [{"url": name, "health": "ready", "waiting": waiting, "in_flight": requests} for name in "ab"]
    return bool(list(silent_servers(pool, {"a": Ages(seconds, unanswered_s=seconds, **ages)}, speeds, now=0)))


def test_a_server_that_computes_is_silent_only_when_long_replies_cannot_explain_it():
    assert is_silent(35, requests=3, replies=[("b", 1, 0.5)])
    assert is_silent(35, requests=3, awaits_token=True)
    assert is_silent(65, awaits_token=True)
    assert is_silent(310)
    assert not is_silent(200, replies=[("b", 1, 0.5)])
    assert not is_silent(200, requests=50, replies=[("b", 199, 1)])
    assert not is_silent(200, requests=50, replies=[("b", 50, 150)])
    assert not is_silent(310, requests=50, replies=[("a", 5, 0.5)])
    assert not is_silent(310, requests=50, awaits_token=True, is_streaming=True)
    assert not is_silent(310, requests=50, awaits_token=True, waiting=40)


async def test_unstreamed_replies_are_timed_and_token_counts_are_not(with_admin, backend, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.05)
    running = await with_admin(await backend())
    await running.http.post("/tokenize", json={"model": "m", "prompt": "Hi"})
    await running.chat()

    async def speed():
        return (await fleet_of(running))["endpoints"][0]["speed"]

    timed = await eventually(speed)
    assert (timed["model"], timed["measure"], timed["samples"]) == ("m", "reply", 1)


def slow_ones(*servers, now=10):
    """Each server is a name, a model, its replies' length, their times, and maybe its prompts' length."""
    speeds = Speeds()
    for name, model, tokens, times, *prompt in servers:
        speeds.add([Sample(name, model, seconds, tokens, *prompt) for seconds in times], at=0)
    speeds.forget_old(now)
    return [
        name for name, speed in speeds.compare([each[0] for each in servers], now).items() if speed["is_slow"]
    ]


def test_a_server_is_slow_beside_those_that_do_the_same_work():
    quick = [(name, "m", None, [0.02, 0.02, 0.05]) for name in "abc"]
    assert slow_ones(*quick, ("rare", "m", None, [0.2]), now=200) == ["rare"]
    assert slow_ones(*quick, ("long ago", "m", None, [0.2]), now=400) == []
    assert slow_ones(*quick, ("one long prompt", "m", None, [0.03, 3])) == []
    assert slow_ones(*quick, ("two long prompts", "m", None, [0.03, 3, 3])) == []
    assert slow_ones(*quick, ("one cached prompt", "m", None, [0.03, 1, 1, 1])) == ["one cached prompt"]
    assert slow_ones(*quick, ("large model", "other", None, [2, 2, 2])) == []
    assert slow_ones(*quick, ("unstreamed", "m", 5, [2, 2, 2])) == []
    assert slow_ones(("a", "m", 50, [1] * 3), ("wordy", "m", 500, [10] * 3), ("slow", "m", 50, [9] * 3)) == [
        "slow"
    ]


def test_a_server_is_not_slow_for_having_longer_prompts_or_replies():
    quick = [(name, "m", None, [0.03] * 5, 200) for name in "abc"]
    assert slow_ones(*quick, ("documents", "m", None, [1.0] * 5, 20_000)) == []
    assert slow_ones(*quick, ("slow at them", "m", None, [10.0] * 5, 20_000)) == ["slow at them"]
    assert slow_ones(("yes or no", "m", 1, [0.02] * 5), ("sentences", "m", 16, [0.3] * 5)) == []
    assert slow_ones(("essays", "m", 500, [5] * 5, 100), ("summaries", "m", 20, [1.2] * 5, 20_000)) == []


@pytest.fixture
async def two_models(with_admin, backend):
    return await with_admin(*[await backend(name, models=[name[0]]) for name in ("m1", "m2", "n1", "n2")])


async def test_a_model_with_no_server_is_a_fault(two_models):
    admin = two_models.admin
    assert (await admin.post("/api/drain?endpoint=n1&unless_last=1")).status == 200
    assert (await fleet_of(two_models))["verdict"]["label"] == "Healthy"
    refused = await admin.post("/api/drain?endpoint=n2&unless_last=1")
    assert (refused.status, (await refused.json())["error"]["code"]) == (409, "last_endpoint")
    assert await two_models.served_by(model="n") == "n2"
    assert (await admin.post("/api/drain?endpoint=n2")).status == 200
    given, _ = await until_problem(two_models, "model_down", "the model 'n'")
    assert given["label"] == "Degraded"


async def test_a_configured_model_that_no_server_lists_is_a_fault(with_admin, backend):
    running = await with_admin(await backend(), models={"alias": {"targets": [{"name": "typo"}]}})
    await until_problem(running, "model_down", "'typo'")


@pytest.mark.parametrize(
    ("typed", "flags", "is_drained"),
    [("y\n", (), True), ("\n", (), False), ("", (), False), ("n\n", ("--yes",), True), (None, (), True)],
    ids=["yes", "no", "end of input", "--yes", "no terminal"],
)
async def test_drain_asks_before_it_takes_a_models_last_server(
    two_models, llmproxy, monkeypatch, typed, flags, is_drained
):
    keyboard = io.StringIO(typed)
    keyboard.isatty = lambda: typed is not None
    monkeypatch.setattr("sys.stdin", keyboard)
    admin = ("--admin", two_models.admin_url)
    assert await llmproxy("drain", "n1", *admin) == (0, "n1 is draining, with 0 in flight.\n")
    code, text = await llmproxy("drain", "n2", *flags, *admin)
    assert "No other endpoint of default can serve the model 'n'" in text
    assert (code, two_models.endpoint("n2").state) == ((0, "draining") if is_drained else (1, "ready"))


async def test_the_cure_for_one_wrong_key_leaves_the_other_servers_in(with_admin, backend, llmproxy):
    odd, sound = await backend("odd", api_key="other"), await backend("sound", api_key="k")
    cure = "Restart this server with the pool's key, which the others accept."
    await until_problem(await with_admin(odd, sound, pool={"api_key": "k"}), "endpoint", cure)
    doctor = ("doctor", "--data-dir", "none", "--backend", odd.url, sound.url, "--backend-key")
    assert cure in (await llmproxy(*doctor, "k"))[1]
    assert (await llmproxy(*doctor, "neither"))[1].count("correct the pool's api_key") == 2
