import asyncio
import re
import socket
import subprocess
import sys

import httpx

from tests.support.backend import vllm_metrics
from tests.support.overload import FILLERS
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually


async def test_status_drain_and_restore(with_admin, backend, llmproxy, monkeypatch):
    a, b = [await backend(name, models=["m\x1b[2J"]) for name in "ab"]
    running = await with_admin(a, b, admin={"key": "k"})
    monkeypatch.setenv("LLMPROXY_ADMIN", running.admin_url.removeprefix("http://"))
    monkeypatch.setenv("LLMPROXY_ADMIN_KEY", "k")
    assert await llmproxy("drain", "a") == (0, "a is draining, with 0 in flight.\n")
    _, status = await llmproxy("status")
    assert re.search(r"default +1/2 ", status) and re.search(r"default +b +ready +0 +0 +0%", status)
    assert "draining (held by operator)" in status and "\x1b" not in status
    assert await llmproxy("restore", "a", "--pool", "default") == (0, "a is ready.\n")


async def test_explain_prints_filters_and_scores(with_admin, backend, llmproxy):
    scheduler = {
        "filters": [{"type": "tests.admin.plugins:AllBut", "name": "b"}],
        "scorers": [{"type": "least-requests", "weight": 2}, "tests.admin.plugins:Broken"],
    }
    running = await with_admin(await backend("a"), await backend("b"), pool={"scheduler": scheduler})
    await running.chat(headers={"X-Request-Id": "r/1#"})
    code, text = await llmproxy("explain", "r/1#", "--admin", running.admin_url)
    assert code == 0 and "least-requests x2" in text
    assert re.search(r"\na +1\.000 +failed: ZeroDivisionError +2\.000 +chosen", text)
    assert re.search(r"\nb .* removed by tests.admin.plugins:AllBut", text)


async def test_drain_waits_with_progress_and_a_time_limit(with_admin, overload, llmproxy):
    running = await with_admin(overload.backend)
    await overload.fill(running)
    drain = ("drain", "a", "--wait", "--admin", running.admin_url)
    code, text = await llmproxy(*drain, "--timeout", "1s")
    assert code == 1 and f" s: {FILLERS} from this gateway" in text
    assert "not empty after 1 s, and stays drained" in text
    waiting = asyncio.create_task(llmproxy(*drain))
    await eventually(lambda: running.log.count("The operator drains") == 2)
    overload.relieve()
    code, text = await waiting
    assert code == 0 and "a has no requests left.\n" in text
    assert {reply.status for reply in await asyncio.gather(*overload.tasks)} == {200}


async def test_drain_waits_for_other_clients_too_and_fails_on_a_restore(with_admin, backend, llmproxy):
    running = await with_admin(await backend(metrics=vllm_metrics(running=2)))
    await eventually(lambda: running.endpoint("a").metrics)
    drain = ("drain", "a", "--wait", "--admin", running.admin_url)
    code, text = await llmproxy(*drain, "--timeout", "100ms")
    assert code == 1 and "2 more on the engine" in text
    waiting = asyncio.create_task(llmproxy(*drain))
    await eventually(lambda: running.log.count("The operator drains") == 2)
    await running.admin.post("/api/restore?endpoint=a")
    code, text = await waiting
    assert code == 1 and "no longer drained" in text


async def test_drain_goes_on_waiting_when_one_poll_gets_no_answer(with_admin, backend, llmproxy, monkeypatch):
    running = await with_admin(await backend(), await backend("b"))
    request, lost = httpx.request, []

    def lose_first_poll(method, *arguments, **options):
        if method == "GET" and not lost:
            lost.append(method)
            raise httpx.RemoteProtocolError("Server disconnected")
        return request(method, *arguments, **options)

    monkeypatch.setattr(httpx, "request", lose_first_poll)
    code, text = await llmproxy("drain", "a", "--wait", "--admin", running.admin_url)
    assert lost and code == 0 and text.endswith("a has no requests left.\n")


async def test_who_is_held_and_why_is_explained(with_admin, overload, llmproxy):
    running = await with_admin(overload.backend)
    await overload.fill(running)
    held = overload.send(running, headers={"X-Request-Id": "r"})
    await running.until_metric("llmproxy_held_requests", 1)
    _, text = await llmproxy("explain", "r", "--admin", running.admin_url)
    assert re.search(r"Outcome +held", text) and "so far, waiting for its turn at a full endpoint" in text
    (pool,) = (await (await running.admin.get("/api/endpoints")).json())["pools"]
    assert (pool["queued"], pool["held"]) == (1, {"cache": 0, "fairness": 1, "background": 0})
    assert "1 for fairness" in (await llmproxy("status", "--admin", running.admin_url))[1]
    dry_run = await (await running.admin.post("/api/explain", json=chat_body())).json()
    assert (dry_run["would_queue"], dry_run["held_for"]) == (True, "fairness")
    overload.relieve()
    await held
    decision = await (await running.admin.get("/api/decisions/r")).json()
    assert (decision["is_held"], decision["held_for"]) == (False, "fairness")
    assert 0 < decision["held_s"] <= decision["queued_s"]


async def test_explain_names_a_fallback_and_why_a_cut_stream_was_not_resumed(cut_fallback, llmproxy):
    _, text = await llmproxy("explain", "r", "--admin", cut_fallback.admin_url)
    assert re.search(r"\nFallbacks +small\n", text)
    assert re.search(r"\nResumes +not resumed \(several_choices\)\nObstacle +\w", text)


async def test_each_mistake_gets_its_own_advice(with_admin, backend, llmproxy):
    running = await with_admin(await backend(), admin={"key": "k"})
    admin = ("--admin", running.admin_url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for arguments, advice in (
            (("status", *admin), "needs the admin key"),
            (("status", *admin, "--admin-key", "x"), "did not accept the admin key"),
            (("explain", "gone", *admin, "--admin-key", "k"), "was not found"),
            (("drain", "x", *admin, "--admin-key", "k"), "There is no endpoint 'x'"),
            (("status", "--admin", running.url), "is not an admin listener"),
            (("status", "--admin", "nonsense"), "write HOST:PORT"),
            (("status", "--admin", str(closed.getsockname()[1])), "running with --admin?"),
        ):
            code, text = await llmproxy(*arguments)
            assert code == 1 and advice in text


def test_the_command_line_loads_no_http_library_until_it_needs_one():
    code = "import sys, llmproxy.cli; assert not {'httpx', 'aiohttp', 'opentelemetry'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_no_control_character_reaches_the_terminal(with_admin, backend, llmproxy):
    running = await with_admin(await backend(models=["m\x9b2J"]))
    for model in ("m\x9b2J", "unknown\x9b2J"):
        await running.chat(model=model, session="s\x9b", headers={"X-Request-Id": model[0]})
    for command in (["status"], ["usage"], ["explain", "m"], ["explain", "u"], ["explain", "\x9b"]):
        _, text = await llmproxy(*command, "--admin", running.admin_url)
        assert text and text.replace("\n", "").isprintable(), command


async def test_status_prints_shared_problems_once_and_roles_and_ranks_only_where_there_are_some(
    with_admin, backend, llmproxy
):
    plain = await with_admin(await backend("plain"))
    _, text = await llmproxy("status", "--admin", plain.admin_url)
    assert not re.search("ROLE|RANK|CACHE SOURCE|Problems", text)

    gauges = ("num_requests_running", "num_requests_waiting")
    page = "".join(f'vllm:{name}{{engine="{rank}"}} {rank * 7}\n' for name in gauges for rank in (0, 1))
    down = [await backend(name, health=503) for name in "xy"]
    pool = pool_of(await backend("wide", metrics=page), *down, split={"connector": "nixl"})
    pool["discovery"][0]["endpoints"][0]["labels"] = {"llm-d.ai/role": "decode"}
    running = await with_admin(pools={"default": pool})

    async def printed():
        _, text = await llmproxy("status", "--admin", running.admin_url)
        return "RANK" in text and "Problems:" in text and text

    text = await eventually(printed)
    assert re.search(r"\ndefault +wide +ready .* decode\b", text), text
    assert re.search(r"\ndefault +wide +1 +14 +7 +7 ", text), text
    assert re.search(r"\n  x, y \(pool default\): .*503", text), text
