"""Until its first token a request can move, on every API and whatever came before."""

import asyncio
import json

import pytest

from llmproxy.protocol.routes import Api
from tests.gateway.wire import IN_ORDER, NO_POLLS, ROLE, Held, arrived, replying
from tests.support.backend import DONE, answer, event
from tests.support.proxy import chat_body
from tests.support.recordings import PATHS, api_of, recorded

A_FIRST = {"scheduler": IN_ORDER, "monitor": NO_POLLS}
LLAMACPP_MISTAKE = recorded("llamacpp/err_malformed_json")


async def post(gateway, api, stream, **fields):
    return await gateway.http.post(PATHS[api], json=chat_body(stream=stream, **fields))


@pytest.mark.parametrize(
    "name",
    [
        *(f"abort_{api}_stream_queued" for api in ("chat", "messages", "responses")),
        *(f"killed_{api}_stream_queued" for api in ("messages", "responses")),
        *(f"{how}_{api}" for how in ("abort", "killed") for api in ("messages", "responses")),
        *(f"drain_new_{api}{form}" for api in ("chat", "messages", "responses") for form in ("", "_stream")),
    ],
)
async def test_a_request_leaves_a_stopping_vllm_unseen(backend, proxy, name):
    api, stream = api_of(name), "stream" in name
    good = recorded(f"vllm/{api}{'_stream' * stream}")
    a, b = await backend("a", script=recorded(f"vllm/sigterm/{name}")), await backend("b", script=good)
    reply = await post(await proxy(a, b, pool=A_FIRST), api, stream)
    assert (reply.status, await reply.read()) == (200, good.body)
    assert (reply.headers["X-LLMProxy-Endpoint"], len(a.requests)) == ("b", 1)


@pytest.mark.parametrize(
    ("api", "first"),
    [
        (Api.CHAT, b'data: {"error":{"message":"x","code":500}}\n\n'),
        (Api.COMPLETIONS, b'data: {"error":{"message":"x","code":503}}\n\n'),
        (Api.MESSAGES, b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'),
        (Api.RESPONSES, b'event: error\ndata: {"type":"error","code":"server_error","message":"x"}\n\n'),
        (Api.RESPONSES, b'data: {"type":"response.failed","response":{"status":"failed"}}\n\n'),
    ],
)
@pytest.mark.parametrize("ends", [True, False], ids=["and ends", "and hangs"])
async def test_an_error_as_the_first_event_moves_the_request(backend, proxy, api, first, ends):
    async def failing(received):
        await received.start_stream()
        await received.send(b": queued\n\n", first)
        await (received.end_stream() if ends else received.hang())

    good = recorded(f"vllm/{api}_stream")
    gateway = await proxy(await backend("a", script=failing), await backend("b", script=good), pool=A_FIRST)
    assert await (await post(gateway, api, True)).read() == good.body


async def test_a_clients_mistake_in_an_event_is_passed_on(backend, proxy):
    mistake = b'data: {"error":{"message":"too long","code":400}}\n\n'
    a, b = await backend("a", script=lambda received: received.stream(mistake, DONE)), await backend("b")
    gateway = await proxy(a, b, pool={**A_FIRST, "ejection": {"failures": 1}})
    assert await (await gateway.open_chat(stream=True)).read() == mistake + DONE
    assert (b.requests, gateway.endpoint("a").ejections) == ([], 0)


@pytest.mark.parametrize("size", [10, 611_000])
async def test_a_response_that_was_created_long_ago_still_moves(backend, proxy, size):
    created = {"type": "response.created", "response": {"instructions": "x" * size, "id": "resp_lost"}}

    async def dying(received):
        await received.start_stream()
        await received.send(b"data: %b\n\n" % json.dumps(created).encode())
        await asyncio.sleep(0.3)
        received.reset()

    good = recorded("vllm/responses_stream")
    gateway = await proxy(await backend("a", script=dying), await backend("b", script=good), pool=A_FIRST)
    assert await (await post(gateway, Api.RESPONSES, True)).read() == good.body


async def test_a_background_response_is_announced_at_once(backend, proxy):
    created = b'data: {"type":"response.created","response":{"id":"resp_1","background":true}}\n\n'

    async def queued(received):
        await received.start_stream()
        await received.send(created)
        await received.hang()

    reply = await post(await proxy(await backend(script=queued)), Api.RESPONSES, True)
    assert await reply.content.readuntil(b"\n\n") == created


async def test_half_a_body_of_json_is_not_seen(backend, proxy):
    async def half(received):
        await received.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 9\r\n\r\n{"
        )
        await asyncio.sleep(0.05)
        received.reset()

    gateway = await proxy(await backend("a", script=half), await backend("b"), pool=A_FIRST)
    assert await gateway.served_by() == "b"


@pytest.mark.parametrize("stream", [False, True])
async def test_an_echoed_abort_is_no_abort(backend, proxy, stream):
    echo = recorded(f"vllm/echo/responses_metadata_{'stream' if stream else 'abort'}")
    fleet = [await backend(name, script=echo) for name in "abc"]
    gateway = await proxy(*fleet)
    for _ in range(5):
        assert await (await post(gateway, Api.RESPONSES, stream)).read() == echo.body
    assert sum(len(one.requests) for one in fleet) == 5
    assert (
        await gateway.metric("llmproxy_ejections_total") + await gateway.metric("llmproxy_errors_total") == 0
    )


@pytest.mark.parametrize(
    ("servers", "script"), [("a", LLAMACPP_MISTAKE), ("abcd", LLAMACPP_MISTAKE), ("abcd", replying(500))]
)
async def test_a_poisonous_request_is_tried_twice_at_most_and_ejects_nobody(backend, proxy, servers, script):
    fleet = [await backend(name, script=script) for name in servers]
    gateway = await proxy(*fleet)
    for _ in range(40):
        before = sum(len(one.requests) for one in fleet)
        assert (await gateway.chat()).status == 500
        assert sum(len(one.requests) for one in fleet) - before <= min(len(fleet), 2)
    assert await gateway.metric("llmproxy_ejections_total") == 0


@pytest.mark.parametrize("script", [replying(500), recorded("vllm/sigterm/drain_new_chat")])
async def test_all_that_a_crashed_engine_answers_with_500_moves(backend, proxy, script):
    a, b = await backend("a", script=(held := Held(script))), await backend("b")
    gateway = await proxy(a, b, pool=A_FIRST, retries={"budget": 0})
    served = asyncio.gather(*(gateway.served_by(stream=True) for _ in range(80)))
    await arrived(80, a)
    held.release()
    assert set(await served) == {"b"}
    assert gateway.endpoint("a").state == "ejected"


async def test_two_draining_servers_do_not_hide_a_sound_one(backend, proxy):
    draining = recorded("vllm/sigterm/drain_new_chat")
    fleet = [await backend(name, script=answer if name == "c" else draining) for name in "abc"]
    assert await (await proxy(*fleet, pool=A_FIRST)).served_by() == "c"


async def test_a_torn_event_is_never_forwarded(backend, proxy):
    torn = await backend("a", script=lambda received: received.stream(ROLE, event("lost")[:-20]))
    gateway = await proxy(torn, await backend("b"), pool=A_FIRST)
    assert await (await gateway.open_chat(stream=True)).read() == event("Hello") + event("!", "stop") + DONE
