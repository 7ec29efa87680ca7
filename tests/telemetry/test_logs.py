import io
import json
import logging
import re

import pytest

from llmproxy.telemetry import logs
from llmproxy.telemetry.records import RequestRecord
from tests.gateway.wire import exchange, request
from tests.support.waiting import eventually


async def test_the_access_log_has_one_line_per_request(proxy, backend):
    running = await proxy(await backend(models=["m\nforged"]))
    await running.http.get("/health")
    await running.chat(model="m\nforged", stream=True, headers={"X-Request-Id": "r1"})
    (line,) = await eventually(lambda: re.findall(r"Z access +(.*)", running.log))
    start = re.escape(r"200 POST /v1/chat/completions id=r1 model=m\nforged endpoint=a")
    assert re.fullmatch(start + r"( queued=\d+ms)? ttft=\d+ms total=\d+ms client=127.0.0.1", line)


async def test_the_access_log_names_the_user_in_one_word_and_the_address_of_a_stranger(proxy, backend):
    running = await proxy(await backend(), auth={"keys": [{"name": "team", "key": "k"}]})
    await running.chat(headers={"x-api-key": "k"}, user="ann@example.com key=root\n")
    await running.chat()
    await eventually(lambda: running.log.count(" access ") == 2)
    assert " client=127.0.0.1 user=ann@example.com%20key%3Droot%0A\n" in running.log
    assert re.search(r" 401 POST .* client=127.0.0.1\n", running.log)


async def test_the_access_log_can_be_switched_off(proxy, backend):
    running = await proxy(await backend(), log={"access": False})
    await running.chat()
    await running.until_metric("llmproxy_requests_total", 1)
    await running.proxy.drain(grace=False)
    await eventually(lambda: "Draining" in running.log)
    assert "/v1/chat" not in running.log


async def test_every_json_line_is_json_even_a_traceback(proxy, backend):
    scheduler = {"scorers": ["tests.admin.plugins:Broken"]}
    running = await proxy(await backend(), pool={"scheduler": scheduler}, log={"format": "json"})
    for _ in range(3):
        await running.chat(stream=True, headers={"X-Request-Id": "r1"})
    await eventually(lambda: running.log.count('"access"') == 3)
    lines = [json.loads(line) for line in running.log.splitlines()]
    assert {"id": "r1", "endpoint": "a", "status": 200, "attempts": 1}.items() <= lines[-1].items()
    assert lines[-1]["ttft_s"] <= lines[-1]["duration_s"]
    (failure,) = (line for line in lines if "exception" in line)
    assert "ZeroDivisionError" in failure["exception"]
    assert await running.metric("llmproxy_plugin_errors_total") == 3


async def test_no_secret_or_prompt_is_logged_or_served(serve, backend):
    a = await backend(api_key="secret-backend")
    keys = ("--backend-key", "secret-backend", "--api-key", "secret-client", "--admin-key", "secret-admin")
    running = await serve("--backend", a.url, "--admin", "127.0.0.1:0", "--log-level", "debug", *keys)
    for key in ("secret-client", "secret-wrong"):
        headers = {"Authorization": f"Bearer {key}", "X-Request-Id": key[7:]}
        await running.chat("secret-prompt", session="secret-session", headers=headers)
        await running.http.get(f"/v1/models?key={key}", headers=headers)
    await eventually(lambda: running.log.count(" access ") == 4)
    admin = re.search(r"admin API at (\S+)", running.log)[1]
    for path in ("/metrics", "/dashboard/state", "/api/decisions/client"):
        reply = await running.http.get(admin + path, headers={"Authorization": "Bearer secret-admin"})
        assert reply.status == 200 and "secret-" not in await reply.text()
    assert "secret-" not in running.log


def test_lines_that_a_slow_reader_leaves_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(logs, "_MAX_PENDING_LINES", 3)
    stream = io.StringIO()
    handler = logs.Logs(stream)
    for _ in range(5):
        handler.access(RequestRecord("id", "GET", "/"))
    handler.start()
    handler.stop()
    assert (stream.getvalue().count("\n"), handler.dropped) == (3, 2)


@pytest.mark.parametrize("form", ["text", "json"])
async def test_no_control_character_reaches_the_log(proxy, backend, form):
    controls = "\x1b\x7f\x85\x9b\u2028"
    running = await proxy(await backend(models=[f"m{controls}"]), log={"format": form})
    await running.chat(model=f"m{controls}", headers={"X-Request-Id": "r\x9b"})
    await exchange(running, request(target="/\x9b"))
    logging.getLogger("llmproxy").warning("A client said %s", controls, exc_info=ValueError(controls))
    await eventually(lambda: "A client said" in running.log)
    assert "/v1/chat/completions" in running.log and running.log.replace("\n", "").isprintable()
