"""Legs that fail, come late or are abandoned."""

import asyncio
import time

import pytest

from llmproxy.fleet.health import State
from llmproxy.fleet.problems import problems_of
from llmproxy.protocol.heartbeats import HEARTBEAT
from tests.gateway.wire import IN_ORDER
from tests.split.rig import (
    PREFILL_HEADER,
    cold,
    failing_with_parameters,
    member,
    parameters,
    prefill,
    results,
    split_pool,
    until_idle,
)
from tests.support.backend import DONE, answer, event
from tests.support.proxy import pool_of
from tests.support.recordings import recorded
from tests.support.waiting import eventually

STRICT = {"ejection": {"failures": 1, "backoff": "60s"}}


async def reset(received):
    received.reset()


def status(code):
    return lambda received: received.reply({"error": {"message": "No.", "code": code}}, code)


def hang(received):
    return received.hang()


def ejected(running):
    return [
        each.name for each in running.proxy.runners["default"].pool.endpoints if each.state is State.EJECTED
    ]


@pytest.mark.parametrize(
    ("script", "is_blamed"), [(reset, True), (status(500), True), (status(503), False), (status(404), False)]
)
async def test_a_failed_prefill_is_tried_on_a_farther_server(backend, proxy, script, is_blamed):
    near = await backend("near", script=script)
    far = await backend("far", script=prefill)
    members = member(near, "prefill", rack=1), member(far, "prefill"), member(await backend("d"), rack=1)
    running = await proxy(pools={"default": split_pool(*members, pool=STRICT)})
    reply = await running.chat(cold(), stream=True)
    assert (reply.status, reply.headers[PREFILL_HEADER]) == (200, "far")
    assert ejected(running) == ["near"] * is_blamed
    await until_idle(running)


@pytest.mark.parametrize(
    ("script", "is_blamed"),
    [
        (reset, True),
        (status(500), True),
        (hang, True),
        (status(400), False),
        (answer, False),  # It has no connector, so its reply has no parameters.
        (lambda received: received.reply(b"[" * 9 * 2**20), False),
    ],
)
async def test_with_no_other_prefill_server_the_decode_server_does_it_all(pair, script, is_blamed):
    running, _, d = await pair(script, pool=STRICT, timeouts={"first_token": "0.5s"})
    reply = await running.chat(cold())
    assert reply.status == 200
    assert PREFILL_HEADER not in reply.headers
    assert parameters(d) == [None]
    assert ejected(running) == ["p"] * is_blamed
    assert await results(running) == {"prefill_failed": 1}
    await until_idle(running)


async def test_a_bad_request_gets_the_decode_servers_error_after_one_prefill(backend, proxy):
    prefills = [await backend(name, script=status(400)) for name in "ab"]
    d = await backend("d", script=lambda received: received.reply({"error": "Too long."}, 400))
    running = await proxy(pools={"default": split_pool(*(member(p, "prefill") for p in prefills), member(d))})
    assert await (await running.chat(cold())).json() == {"error": "Too long."}
    assert sum(len(p.requests) for p in prefills) == 1


@pytest.mark.parametrize(
    "name", ["chat_decode_prefill_server_gone", "chat_decode_stream_prefill_server_gone"]
)
async def test_blocks_that_cannot_be_read_are_held_against_the_prefill_server(pair, name):
    script = failing_with_parameters(recorded(f"vllm/split/{name}"))
    running, p, _ = await pair(on_decode=script, pool={"ejection": {"backoff": "60s"}})
    for _ in range(4):
        reply = await running.chat(cold(), stream="stream" in name)
        assert "Hello" in await reply.text()
        assert "error" not in await reply.text()
        assert PREFILL_HEADER not in reply.headers
    assert ejected(running) == ["p"]
    assert len(p.requests) == 3
    assert await results(running) == {"transfer_failed": 3, "no_endpoint": 1}


@pytest.mark.parametrize("script", [reset, status(500)])
async def test_another_decode_server_gets_a_prefill_of_its_own(backend, proxy, script):
    p = await backend("p", script=prefill)
    first, second = await backend("a", script=script), await backend("b")
    members = member(p, "prefill"), member(first), member(second)
    running = await proxy(pools={"default": split_pool(*members, pool=STRICT | {"scheduler": IN_ORDER})})
    assert await running.served_by(cold()) == "b"
    given = [each["remote_request_id"] for each in parameters(first) + parameters(second) if each]
    assert len(set(given)) == len(given) == len(p.requests) == 2
    assert ejected(running) == ["a"]
    assert await results(running) == {"split": 1}


async def test_no_prefill_begins_before_the_decode_server_has_room(pair):
    go_on = asyncio.Event()

    async def slow(received):
        await go_on.wait()
        await answer(received)

    running, p, d = await pair(on_decode=slow, pool={"max_in_flight": 1})
    both = asyncio.gather(running.chat(cold()), running.chat(cold()))
    await running.until_metric("llmproxy_queued_requests", 1)
    await eventually(lambda: d.requests)
    assert len(p.requests) == 1
    go_on.set()
    assert [reply.headers[PREFILL_HEADER] for reply in await both] == ["p", "p"]


async def late_body(received):
    body = recorded("vllm/split/chat_prefill").body
    await received.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(body))
    await asyncio.sleep(0.6)
    await received.write(body)


async def pause_the_proxy(received):
    await prefill(received)
    time.sleep(0.9)  # The proxy shares this event loop, so its reply lies unread.


@pytest.mark.parametrize("script", [late_body, pause_the_proxy])
async def test_parameters_near_the_end_of_their_lease_are_never_sent(pair, script):
    running, _, d = await pair(script, split={"lease": "0.6s"}, pool=STRICT)
    assert (await running.chat(cold())).status == 200
    assert parameters(d) == [None]
    assert await results(running) == {"expired": 1}
    assert not ejected(running)


async def test_a_stream_that_its_engine_has_not_taken_in_time_is_called_off(pair):
    running, _, d = await pair(on_decode=failing_with_parameters(hang), split={"lease": "1s"})
    assert "Hello" in await (await running.chat(cold(), stream=True)).text()
    await d.requests[0].closed.wait()
    assert await results(running) == {"expired": 1}


async def test_a_slow_prefill_and_a_queue_on_the_decode_server_use_up_no_lease(pair):
    async def slow(received):
        await asyncio.sleep(1.6)
        await prefill(received)

    async def queued(received):
        await received.start_stream()
        await asyncio.sleep(1.6)
        await received.send(event("Hello", "stop"), DONE)
        await received.end_stream()

    running, _, _ = await pair(slow, queued, split={"lease": "2s"}, timeouts={"commit": "0.3s"})
    body = await (await running.chat(cold(), stream=True)).text()
    assert body.startswith(HEARTBEAT.decode())
    assert "Hello" in body
    assert await results(running) == {"split": 1}


@pytest.mark.parametrize("leg", ["p", "d"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_ends_the_running_leg(pair, leg, stream):
    running, p, d = await pair(hang if leg == "p" else prefill, hang, pool=STRICT)
    server, text = p if leg == "p" else d, cold()
    request = asyncio.create_task(running.chat(text, stream=stream))
    await eventually(lambda: server.requests)
    request.cancel()
    await server.requests[0].closed.wait()
    await until_idle(running)
    assert not ejected(running)
    assert await running.metric("llmproxy_prompt_tokens_total") > 200, "the work that it caused is charged"
    assert await results(running) == {"cancelled" if leg == "p" else "split": 1}
    if leg == "p":
        p.script, d.script = prefill, answer
        assert (await running.chat(text)).headers[PREFILL_HEADER] == "p", "the decode server is still cold"


async def test_a_slow_prefill_gives_way_to_a_fallback(backend, proxy):
    p, d = await backend("p", script=hang), await backend("d")
    spare = await backend("spare", models=["small"])
    running = await proxy(
        pools={"default": split_pool(member(p, "prefill"), member(d)), "spare": pool_of(spare)},
        models={"m": {"pool": "default", "fallbacks": [{"name": "small", "after": "0.3s"}]}},
    )
    reply = await running.chat(cold(), stream=True)
    assert reply.headers["X-LLMProxy-Endpoint"] == "spare"
    assert PREFILL_HEADER not in reply.headers
    assert (parameters(d), parameters(spare)) == ([], [None])
    await until_idle(running)
    assert await results(running) == {"cancelled": 1}

    async def slow(received):
        await asyncio.sleep(0.6)
        await prefill(received)

    p.script = slow
    assert await running.served_by(cold()) == "d", "only a stream gives way"


@pytest.mark.parametrize("reports_usage", [True, False])
async def test_a_request_is_charged_once_and_for_what_was_transferred(pair, reports_usage):
    async def all_cached(received):
        usage = {
            "prompt_tokens": 294,
            "completion_tokens": 2,
            "prompt_tokens_details": {"cached_tokens": 294},
        }
        await received.reply({"choices": [{"finish_reason": "stop"}], "usage": usage})

    running, _, _ = await pair(on_decode=all_cached if reports_usage else answer)
    await running.chat(cold(), stream=not reports_usage)
    await running.until_metric("llmproxy_requests_total", 1)
    assert await running.metric("llmproxy_prompt_tokens_total") == 294
    assert await running.metric("llmproxy_cached_tokens_total") == 0
    assert await running.metric("llmproxy_retries_total") == 0


async def test_one_decode_server_that_cannot_read_ejects_no_prefill_server(backend, proxy):
    p, bad = (
        await backend("p", script=prefill),
        await backend("bad", script=failing_with_parameters(status(500))),
    )
    members = member(p, "prefill"), member(bad), member(await backend("good"))
    running = await proxy(pools={"default": split_pool(*members, pool=STRICT | {"scheduler": "round-robin"})})
    for _ in range(8):
        await running.served_by(cold())
    assert await results(running) == {"split": 4, "transfer_failed": 1, "no_endpoint": 3}
    assert not ejected(running)
    assert "cannot read blocks from the prefill server p" in problems_of(running.endpoint("bad"))[0]


async def test_a_prefill_server_that_two_decode_servers_cannot_read_is_ejected(backend, proxy):
    decodes = [member(await backend(name, script=failing_with_parameters(status(500)))) for name in "ab"]
    members = member(await backend("p", script=prefill), "prefill"), *decodes
    running = await proxy(pools={"default": split_pool(*members, pool=STRICT | {"scheduler": "round-robin"})})
    for expected in ([], ["p"]):
        await running.served_by(cold())
        assert ejected(running) == expected


@pytest.mark.parametrize(("script", "words"), [(answer, "--kv-transfer-config"), (status(400), "status 400")])
async def test_a_prefill_server_that_never_hands_over_is_named_and_passed_over(backend, proxy, script, words):
    near, far = await backend("near", script=script), await backend("far", script=prefill)
    members = member(near, "prefill", rack=1), member(far, "prefill"), member(await backend("d"), rack=1)
    running = await proxy(pools={"default": split_pool(*members)})
    replies = [await running.chat(cold()) for _ in range(5)]
    assert [reply.headers.get(PREFILL_HEADER) for reply in replies] == [None] * 3 + ["far"] * 2
    assert words in problems_of(running.endpoint("near"))[0]

    near.script = prefill
    await far.stop()
    assert (await running.chat(cold())).headers[PREFILL_HEADER] == "near"
    assert not problems_of(running.endpoint("near"))
