"""Listing and finding requests: those that wait, those that share an id, and the words of their errors."""

import json
import re

import pytest

from llmproxy.admin import failures, history
from llmproxy.telemetry import records
from llmproxy.telemetry.records import RequestRecord
from tests.gateway.wire import hanging
from tests.support.backend import DONE, event, vllm_metrics
from tests.support.proxy import chat_body, pool_of
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, key, sent_by


async def get(running, path):
    return await (await running.admin.get(path)).json()


async def until_listed(running, which, count):
    async def listed():
        found = (await get(running, f"/api/decisions?{which}=1"))["decisions"]
        return len(found) == count and found

    return await eventually(listed, what=f"{count} {which}")


async def test_all_that_wait_are_listed_and_found_however_many_came_later(
    with_admin, backend, send, llmproxy, monkeypatch
):
    monkeypatch.setattr(records, "RECENT_REQUESTS", 2)
    server = await backend(script=hanging)
    running = await with_admin(server, pool={"max_in_flight": 1}, auth={"keys": [key()]})
    send(running, headers=TEAM)
    await eventually(lambda: server.requests)
    send(running, headers={**TEAM, "X-Request-Id": "first"})
    [earlier] = await until_listed(running, "waiting", 1)
    send(running, 60, headers=TEAM)
    listed = await until_listed(running, "waiting", 61)
    first = listed[0]
    assert (first["id"], first["key"], first["waits_for"]) == ("first", "team", "room")
    assert first["queued_s"] > earlier["queued_s"] > 0
    assert listed == sorted(listed, key=lambda each: -each["queued_s"])
    _, text = await llmproxy("explain", "first", "--admin", running.admin_url)
    assert re.search(r"Outcome +queued", text) and "so far, waiting for room under max_in_flight" in text
    assert not re.search(r"Queued +0.00 ms", text)
    [team] = (await get(running, "/api/keys"))["keys"]
    assert (team["running"], team["waiting"]) == (1, 61)


async def test_those_that_wait_in_an_engine_are_listed_too(with_admin, backend, send, llmproxy):
    server = await backend(script=hanging, metrics=vllm_metrics(running=1, waiting=2))
    running = await with_admin(server, pool={"hold": {"enabled": False}}, auth={"keys": [key()]})
    for number in range(3):
        send(running, headers={**TEAM, "X-Request-Id": f"r{number}"})
        await eventually(lambda number=number: len(server.requests) > number)
    listed = await until_listed(running, "waiting", 2)
    assert [(each["id"], each["key"]) for each in listed] == [("r1", "team"), ("r2", "team")]
    assert all(each["engine_wait_s"] > 0 for each in listed)

    async def key_shows_it():
        [team] = (await get(running, "/api/keys"))["keys"]
        return (team["running"], team["waiting"]) == (1, 2)

    async def explain_shows_it():
        return "probably in its queue" in (await llmproxy("explain", "r2", "--admin", running.admin_url))[1]

    await eventually(key_shows_it)
    await eventually(explain_shows_it)
    assert (await get(running, "/api/decisions/r0"))["engine_wait_s"] is None


async def test_each_kind_of_wait_has_its_reason_and_ends_with_the_wait(with_admin, overload, send):
    pools = {
        "default": pool_of(overload.backend),
        "sleepy": pool_of(pre_schedule={"type": "scale-from-zero"}),
    }
    running = await with_admin(pools=pools, models={"later": {"pool": "sleepy"}})
    await overload.fill(running)
    send(running, model="later")
    send(running)
    send(running, service_tier="flex")

    async def reasons():
        listed = (await get(running, "/api/decisions?waiting=1"))["decisions"]
        return {each["waits_for"] for each in listed if each["reason"]} == {"wake", "fairness", "background"}

    await eventually(reasons)
    overload.relieve()

    async def only_one_is_left():
        listed = (await get(running, "/api/decisions?waiting=1"))["decisions"]
        return [each["reason"] for each in listed] == ["its pool to wake"]

    await eventually(only_one_is_left)
    assert (await running.admin.get("/api/decisions?waiting=1&failed=1")).status == 400


async def test_a_key_says_that_it_is_refused_or_demoted(with_admin, backend, monkeypatch):
    monkeypatch.setattr(history, "STEP", 0.5)
    keys = [key("strict", tokens_per_day=1), key("lenient", tokens_per_day=1, over_limit="demote")]
    running = await with_admin(await backend(), auth={"keys": keys})
    assert [(await running.chat(headers=sent_by(name))).status for name in ("strict", "lenient")] == [
        429,
        200,
    ]

    async def shown():
        described = [(each["refused"], each["demoted"]) for each in (await get(running, "/api/keys"))["keys"]]
        return described == [({"request_exceeds_budget": 1}, 0), ({}, 1)]

    await eventually(shown)
    problems = (await get(running, "/api/endpoints"))["verdict"]["problems"]
    assert [(each["kind"], each["severity"]) for each in problems] == [
        ("key_refused", "note"),
        ("key_demoted", "note"),
    ]


async def test_a_failure_and_the_retry_with_its_id_can_both_be_explained(with_admin, backend, llmproxy):
    running = await with_admin(await backend())
    for model in ("lama", "m"):
        await running.chat(model=model, headers={"X-Request-Id": "r"})
    [failure] = await until_listed(running, "failed", 1)
    retry = await get(running, "/api/decisions/r")
    assert (retry["status"], [each["ref"] for each in retry["same_id"]]) == (200, [failure["ref"]])
    assert (await get(running, f"/api/decisions/r?ref={failure['ref']}"))["status"] == 404
    assert (await running.admin.get("/api/decisions/r?ref=other")).status == 404
    explain = ("explain", "r", "--admin", running.admin_url)
    assert re.search(rf"{failure['ref']} .* 404 model_not_found", (await llmproxy(*explain))[1])
    assert re.search("Outcome +404", (await llmproxy(*explain, "--ref", failure["ref"]))[1])


async def test_a_back_ends_error_keeps_its_words_in_any_shape(with_admin, backend):
    invalid = {"loc": ["body", "n"], "msg": "Not a number", "input": "the prompt"}
    page = "<html><style>p {}</style><h1>Too large</h1>\n<p>nginx &amp; co</html>"
    shapes = [
        (b"No such <thing> \xff\n", "No such <thing> \ufffd"),
        (page, "Too large nginx & co"),
        ({"detail": "Not here"}, "Not here"),
        ({"detail": [invalid]}, "body.n: Not a number"),
        ({"object": "error", "message": "Flat"}, "Flat"),
        ({"error": "Bare"}, "Bare"),
        ({"fault": 7}, '{"fault": 7}'),
        ("x" * 5000, "x" * 2000),
    ]
    server = await backend(script=lambda received: received.reply(shapes[received.json["seed"]][0], 400))
    running = await with_admin(server)
    for number, (_, words) in enumerate(shapes):
        await running.chat(seed=number, headers={"X-Request-Id": "r"})
        assert (await get(running, "/api/decisions/r"))["message"] == words


@pytest.mark.parametrize("error", [{"message": "No grammar", "code": 400}, {"code": 400}])
async def test_a_stream_that_ends_in_an_error_is_no_plain_200(with_admin, backend, error):
    last = b"data: %b\n\n" % json.dumps({"error": error}).encode()
    running = await with_admin(await backend(script=lambda received: received.stream(event(), last, DONE)))
    await running.chat(stream=True)
    [failure] = await until_listed(running, "failed", 1)
    assert (failure["status"], failure["error"], failure["failed"]) == (200, "upstream_error", True)
    assert error.get("message", "") in failure["message"]


def test_repeats_are_grouped_and_neither_they_nor_made_up_names_push_out_another_failure(monkeypatch):
    monkeypatch.setattr(failures, "KEPT_FAILURES", 40)
    kept = failures.Failures()

    def fail(status, message, model="m"):
        record = RequestRecord("r", "POST", "/")
        record.status, record.message, record.requested_model = status, message, model
        kept.add(record)

    fail(400, "Bad grammar")
    for number in range(100):
        fail(400, f"The prompt has {number} tokens")
        fail(404, "No such model", model="x" * number)
    counts = {each.records[0].message: each.count for each in kept.groups(4) if each.records[0].status == 400}
    assert counts == {"Bad grammar": 1, "The prompt has 99 tokens": 100}
    assert len(kept.kept()) == 40


async def test_the_id_in_a_replys_body_finds_its_request(with_admin, backend):
    async def named(received):
        name = received.json["user"]
        if not received.json["stream"]:
            await received.reply({"id": name})
        elif "messages" in received.target:
            start = {"type": "message_start", "message": {"id": name}}
            text = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hi"}}
            stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
            events = (start, text, stop, {"type": "message_stop"})
            await received.stream(*(b"data: %b\n\n" % json.dumps(each).encode() for each in events))
        else:
            await received.stream(event("Hi", "stop").replace(b'"c"', b'"%b"' % name.encode()), DONE)

    running = await with_admin(await backend(script=named))
    routes = [(path, stream) for path in ("/v1/chat/completions", "/v1/messages") for stream in (False, True)]
    for number, (path, stream) in enumerate([*routes, ("/v1/responses", False), ("/v1/embeddings", False)]):
        reply = await running.http.post(path, json=chat_body(stream=stream, user=f"any_{number}"))
        await reply.read()

        async def found(number=number):
            return (await get(running, f"/api/decisions/any_{number}")).get("id")

        assert await eventually(found, what=path) == reply.headers["X-Request-Id"]
