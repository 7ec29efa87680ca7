import asyncio

import aiohttp
import pytest

from llmproxy.admin import failures
from llmproxy.telemetry import records
from tests.support.backend import answer, event
from tests.support.waiting import eventually

TOO_LONG = "This model's maximum context length is 8 tokens."


async def failed(running, count):
    async def listed():
        found = (await (await running.admin.get("/api/decisions?failed=1")).json())["decisions"]
        return len(found) == count and found

    return await eventually(listed)


async def by_prompt(received):
    if b"long" in received.body:
        await received.reply({"error": {"message": TOO_LONG, "code": 400}}, status=400)
    elif b"cut" in received.body:
        await received.start_stream()
        await received.send(event())
        received.close()
    else:
        await answer(received)


async def test_half_a_character_in_a_models_name_does_not_break_the_lists(with_admin, backend):
    running = await with_admin(await backend())
    assert (await running.chat(model="\ud800")).status == 404
    [failure] = await failed(running, 1)
    assert failure["requested_model"] == "\\ud800"
    assert (await running.admin.get("/dashboard/state")).status == 200


async def test_a_failure_outlasts_good_traffic_and_has_what_the_client_got(
    with_admin, backend, llmproxy, monkeypatch
):
    monkeypatch.setattr(records, "RECENT_REQUESTS", 2)
    running = await with_admin(await backend(script=by_prompt))
    refused = await running.chat(model="lama", headers={"X-Request-Id": "typo"})
    await running.chat("long")
    for _ in range(3):
        await running.served_by()
    passed_on, typo = await failed(running, 2)
    message = (await refused.json())["error"]["message"]
    assert (typo["status"], typo["requested_model"], typo["message"]) == (404, "lama", message)
    assert (passed_on["status"], passed_on["endpoint"], passed_on["message"]) == (400, "a", TOO_LONG)
    code, text = await llmproxy("explain", "typo", "--admin", running.admin_url)
    assert code == 0 and "lama" in text and message in text


async def test_a_cut_stream_has_the_message_of_its_last_event(with_admin, backend):
    running = await with_admin(await backend(script=by_prompt), resume={"enabled": False})
    stream = await running.open_chat("cut", stream=True)
    received = b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for piece in stream.content.iter_any():
            received += piece
    (cut,) = await failed(running, 1)
    assert (cut["status"], cut["error"], cut["requested_model"]) == (200, "reset", "m")
    assert cut["message"].startswith("The back end failed") and cut["message"].encode() in received


async def test_a_flood_of_one_kind_hides_no_other(with_admin, backend, monkeypatch):
    monkeypatch.setattr(failures, "KEPT_FAILURES", 5)
    running = await with_admin(await backend(), auth={"keys": [{"name": "team", "key": "k"}]})
    await running.chat(model="lama", headers={"Authorization": "Bearer k"})
    for number in range(20):
        await running.chat(headers={"X-Request-Id": f"r{number:02}"})
    *flood, oldest = await failed(running, 5)
    assert [each["id"] for each in flood] == ["r19", "r18", "r17", "r16"]
    assert (flood[0]["status"], oldest["requested_model"]) == (401, "lama")


def test_a_short_listing_has_every_kind():
    common = {"error": None, "pool": None, "key": None, "id": "r"}
    summaries = [{**common, "time": time, "status": 502 if time == 0 else 429} for time in range(100)]
    assert [each["time"] for each in failures.choose_failures(summaries, 3)] == [99, 98, 0]


def test_failures_of_one_millisecond_keep_their_order():
    common = {"error": None, "pool": None, "key": None, "time": 1.0}
    given = [{**common, "id": name, "status": status} for name, status in (("b", 1), ("a", 1), ("c", 2))]
    assert failures.choose_failures(given, 3) == given


async def test_a_path_that_is_no_text_can_be_listed(with_admin, backend):
    running = await with_admin(await backend())
    reader, writer = await asyncio.open_connection("127.0.0.1", running.port)
    writer.write(b"GET /caf\xe9 HTTP/1.1\r\nHost: x\r\n\r\n")
    status_line = await reader.readline()
    writer.close()
    await running.http.post("/chat/completions")
    listed = await failed(running, 2 if b"404" in status_line else 1)
    assert "base_url ends in /v1" in listed[0]["message"]


async def test_a_mistyped_switch_is_not_taken_for_no(with_admin, backend):
    running = await with_admin(await backend())
    assert (await running.admin.get("/api/decisions?failed=maybe")).status == 400
