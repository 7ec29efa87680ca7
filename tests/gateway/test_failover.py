"""Before a reply's first byte a failure is unseen. After it, a failure is unmistakable."""

import asyncio

import anthropic
import openai
import pytest

from llmproxy.config.schema import Config
from tests.gateway.wire import (
    ABORT,
    IN_ORDER,
    NO_POLLS,
    ROLE,
    Held,
    arrived,
    connected,
    error_of,
    hanging,
    hanging_after_an_event,
    parse_reply,
    replying,
    request,
    resetting,
)
from tests.support.backend import DONE, answer, event
from tests.support.proxy import chat_body
from tests.support.recordings import RECORDINGS

A_FIRST = {"scheduler": IN_ORDER, "monitor": NO_POLLS}
MESSAGES = chat_body()["messages"]


async def closing(received):
    received.close()


async def closing_after_the_head(received):
    await received.start_stream()
    received.close()


def aborting(received):
    return received.stream(ROLE, ABORT, DONE)


FAULTS = {
    "reset": resetting,
    "close": closing,
    "head only": closing_after_the_head,
    "not http": lambda received: received.write(b"hello\r\n\r\n"),
    "endless head": lambda received: received.write(b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 60_000),
    "502": replying(502),
    "503": replying(503),
    "abort": lambda received: received.stream(ABORT, DONE),
    "role, then abort": aborting,
    "abort, not streamed": replying(200, {"choices": [{"finish_reason": "abort"}]}),
}


@pytest.mark.parametrize("fault", [*FAULTS, "refused"])
async def test_an_early_failure_moves_the_request_and_its_session(backend, proxy, fault):
    a, b = await backend("a"), await backend("b", models=["m"])
    gateway = await proxy(a, pool={"monitor": NO_POLLS})
    assert await gateway.served_by(session="s") == "a"
    static = {"type": "static", "endpoints": [a.entry, b.entry]}
    await gateway.reload(pools={"default": {"discovery": [static], "monitor": NO_POLLS}})
    a.script = FAULTS.get(fault)
    if fault == "refused":
        await a.stop()
    if fault in ("reset", "close"):
        a.requests[0].close()  # on a kept connection it would look stale
        await a.requests[0].closed.wait()
    reply = await gateway.open_chat(session="s", stream=True)
    assert await reply.read() == event("Hello") + event("!", "stop") + DONE
    assert (reply.headers["X-LLMProxy-Endpoint"], len(b.requests)) == ("b", 1)
    a.script = answer
    assert {await gateway.served_by(session="s") for _ in range(5)} == {"b"}


@pytest.mark.parametrize("fault", ["reset", "head only", "502", "503", "abort"])
async def test_a_lone_endpoint_is_tried_again_on_a_new_connection(backend, proxy, fault):
    async def failing_once(received):
        await (FAULTS[fault] if len(a.requests) == 1 else answer)(received)

    a = await backend(script=failing_once)
    assert await (await proxy(a)).served_by(stream=True) == "a"
    assert [seen.earlier_on_connection for seen in a.requests] == [0, 0]


@pytest.mark.parametrize(("retries", "attempts"), [({}, 3), ({"attempts": 1}, 1)])
@pytest.mark.parametrize(("script", "status"), [(resetting, 502), (replying(503, b"busy"), 503)])
async def test_attempts_are_limited_and_the_last_error_is_shown(
    backend, proxy, retries, attempts, script, status
):
    fleet = [await backend(name, script=script) for name in "abcde"]
    reply = await (await proxy(*fleet, retries=retries)).chat()
    assert reply.status == status
    assert (await reply.text() == "busy") == (status == 503)
    assert sorted(len(one.requests) for one in fleet) == [0] * (5 - attempts) + [1] * attempts


async def test_refused_connections_use_up_no_attempts(backend, proxy):
    fleet = [await backend(name) for name in "abcde"]
    gateway = await proxy(*fleet, pool=A_FIRST)
    for one in fleet[:4]:
        await one.stop()
    assert await gateway.served_by() == "e"
    await fleet[4].stop()
    assert await error_of(await gateway.chat()) == (502, "upstream_refused")


@pytest.mark.parametrize("fault", ["reset", "502", "503"])
async def test_a_sick_fleet_does_not_get_its_load_multiplied(backend, proxy, fault):
    fleet = [await backend(name, script=FAULTS[fault]) for name in "abc"]
    gateway = await proxy(*fleet, pool={"monitor": NO_POLLS})
    for _ in range(15):
        await asyncio.gather(*(gateway.chat() for _ in range(10)))
    assert sum(len(one.requests) for one in fleet) < 150 * 1.7


@pytest.mark.parametrize("fault", ["reset", "502", "503", "role, then abort"])
async def test_the_loss_of_a_whole_server_is_covered_whatever_the_budget(backend, proxy, fault):
    a, b = await backend("a", script=(held := Held(FAULTS[fault]))), await backend("b")
    gateway = await proxy(a, b, pool=A_FIRST, retries={"budget": 0})
    served = asyncio.gather(*(gateway.served_by(stream=True) for _ in range(80)))
    await arrived(80, a)
    held.release()
    assert set(await served) == {"b"}


async def test_stale_connections_cost_no_budget_and_eject_nobody(backend, proxy):
    a = await backend(script=lambda r: (resetting if r.earlier_on_connection else answer)(r))
    gateway = await proxy(a, pool={"ejection": {"failures": 1}}, retries={"budget": 0})
    for _ in range(30):
        await gateway.served_by()
    assert sum(not seen.earlier_on_connection for seen in a.requests) == 30
    assert await gateway.metric("llmproxy_ejections_total") == 0


async def test_a_late_abort_that_cannot_be_resumed_is_an_error_and_counts_as_a_failure(backend, proxy):
    recorded = (RECORDINGS / "vllm/sigterm_mid_stream.http").read_bytes()
    a, b = await backend("a", script=lambda received: received.write(recorded)), await backend("b")
    gateway = await proxy(a, b, pool={**A_FIRST, "ejection": {"failures": 1}})
    with pytest.raises(openai.APIError, match="aborted"):
        await sdk_events(gateway, "chat", seen := [])
    assert seen and not any(chunk.choices[0].finish_reason for chunk in seen)
    await gateway.until_metric("llmproxy_errors_total", 1, code="aborted")
    assert await gateway.metric("llmproxy_ejections_total") == 1
    assert await gateway.metric("llmproxy_resumes_total", result="unsupported") == 1


async def sdk_events(gateway, api, seen):
    if api == "messages":
        client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused", max_retries=0)
        opening = client.messages.create(model="m", messages=MESSAGES, max_tokens=9, stream=True)
    else:
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)
        if api == "chat":
            opening = client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        else:
            opening = client.responses.create(model="m", input="Hi", stream=True)
    async with client:
        async for item in await opening:
            seen.append(item)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("ending", ["between events", "inside an event", "silence", "whole"])
async def test_the_sdks_raise_on_a_cut_stream_and_only_then(backend, proxy, api, ending):
    body = (await parse_reply((RECORDINGS / f"vllm/{api}_stream.http").read_bytes())).body
    events, seen = [text + b"\n\n" for text in body.split(b"\n\n")[:-1]], []

    async def script(received):
        if ending == "whole":
            return await received.stream(*events)
        await received.start_stream()
        await received.send(*events[:5], *[events[5][:-30]] * (ending == "inside an event"))
        return await (hanging if ending == "silence" else closing)(received)

    a, b = await backend("a", script=script), await backend("b")
    gateway = await proxy(a, b, pool=A_FIRST, timeouts={"idle": 0.1 if ending == "silence" else 60})
    if ending == "whole":
        await sdk_events(gateway, api, seen)
        assert len(seen) == len(events) - (api == "chat")
        return
    with pytest.raises(Exception, match="The back end"):
        await sdk_events(gateway, api, seen)
    assert len(seen) == 5


@pytest.mark.parametrize("stream", [True, False])
async def test_a_cut_reply_gets_no_proper_ending(backend, proxy, stream):
    async def half(received):
        await received.write(b"HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\n" + event())

    a = await backend(script=hanging_after_an_event if stream else half)
    async with connected(await proxy(a), request(chat_body(stream=stream))) as (reader, _):
        await reader.readuntil(event())
        a.requests[0].reset()
        rest = await reader.read()
    assert DONE not in rest and not rest.endswith(b"0\r\n\r\n")
    assert (b"upstream_reset" in rest, len(a.requests)) == (stream, 1)


def test_the_default_time_limits_allow_long_work():
    limits = Config().timeouts
    assert (limits.connect, limits.first_token, limits.idle, limits.reply) == (3, 600, 120, 3600)


async def test_a_stream_may_outlast_every_limit_while_it_flows(backend, proxy):
    async def ticking(received):
        await received.start_stream()
        for _ in range(40):
            await received.send(event())
            await asyncio.sleep(0.04)
        await received.send(DONE)
        await received.end_stream()

    gateway = await proxy(await backend(script=ticking), timeouts={"idle": 1, "first_token": 1, "reply": 0.1})
    assert await (await gateway.open_chat(stream=True)).read() == event() * 40 + DONE


@pytest.mark.parametrize(("stream", "limit"), [(False, "reply"), (True, "first_token")])
async def test_each_wait_has_a_limit_of_its_own(backend, proxy, stream, limit):
    async def slow(received):
        await asyncio.sleep(0.3)
        await answer(received)

    a = await backend(script=slow)
    short = {"idle": 0.05, "first_token": 0.05, "reply": 0.05}
    assert await (await proxy(a, timeouts=short, pool={"timeouts": {limit: 60}})).served_by(stream=stream)
    a.script = hanging
    reply = await (await proxy(a, timeouts={limit: 0.05})).chat(stream=stream)
    assert await error_of(reply) == (504, "upstream_timeout")
    assert f"timeouts.{limit}" in await reply.text()
    assert len(a.requests) == 2


async def test_a_stream_with_no_first_token_moves(backend, proxy):
    a, b = await backend("a", script=lambda received: received.start_stream()), await backend("b")
    gateway = await proxy(a, b, pool=A_FIRST, timeouts={"first_token": 0.5})
    assert await gateway.served_by(stream=True) == "b"
