"""SGLang's decode servers cannot compute a prompt, so every request is split or refused."""

import asyncio

import pytest

from llmproxy.protocol.engine_metrics import parse_engine_metrics
from llmproxy.protocol.routes import Api
from llmproxy.sim.sequence import Ending
from tests.gateway.wire import IN_ORDER
from tests.split.rig import PREFILL_HEADER, body_for, member, results, split_pool, until_idle
from tests.support.backend import answer
from tests.support.proxy import pool_of
from tests.support.recordings import PATHS
from tests.support.waiting import eventually

SGLANG = {"connector": "sglang"}


async def waits_for_blocks(received):
    if received.json.get("stream"):
        await received.start_stream()
    await received.hang()


def rooms(backend):
    return [received.json.get("bootstrap_room") for received in backend.requests]


@pytest.mark.parametrize(
    ("api", "members"),
    [
        (Api.CHAT, {}),
        (Api.COMPLETIONS, {"prompt": ["a", "b"]}),
        (Api.RESPONSES, {"store": True, "truncation": "auto"}),
    ],
)
async def test_what_vllm_would_serve_whole_is_split(pair, api, members):
    running, p, d = await pair(answer, split=SGLANG | {"local_prefill": True})  # That key still loads.
    sent = body_for(api, "Hi", **members)
    reply = await running.http.post(PATHS[api], json=sent)
    assert (reply.status, reply.headers[PREFILL_HEADER]) == (200, "p")
    await until_idle(running)
    assert p.requests[0].json == d.requests[0].json
    assert d.requests[0].json.keys() - sent.keys() == {"bootstrap_host", "bootstrap_port", "bootstrap_room"}


@pytest.mark.parametrize(
    ("path", "members", "words"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "echo": True, "logprobs": 1}, "log probabilities"),
        ("/v1/responses", {"input": "a", "background": True}, "background"),
        ("/v1/embeddings", {"input": "a"}, "Only chat"),
    ],
)
async def test_what_cannot_be_handed_over_is_refused_with_the_reason(pair, path, members, words):
    running, p, d = await pair(split=SGLANG)
    reply = await running.http.post(path, json={"model": "m", **members})
    error = (await reply.json())["error"]
    assert (reply.status, error["code"]) == (400, "cannot_split")
    assert words in error["message"]
    assert not p.requests + d.requests
    assert await results(running) == {"unsupported": 1}
    await until_idle(running)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_prefill_with_no_other_gives_a_503_and_ends_the_decode_leg(pair, stream):
    async def fail(received):
        await eventually(lambda: d.requests)
        received.reset()

    running, _, d = await pair(fail, waits_for_blocks, SGLANG, {"ejection": {"failures": 1}})
    for _ in range(2):  # The second finds the prefill server ejected.
        reply = await running.chat(stream=stream)
        assert (reply.status, (await reply.json())["error"]["code"]) == (503, "no_prefill")
        assert reply.headers["Retry-After"]
    await d.requests[0].closed.wait()
    assert all(rooms(d))
    assert (running.endpoint("p").ejections, running.endpoint("d").ejections) == (1, 0)
    await until_idle(running)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_prefill_servers_refusal_reaches_the_client(pair, stream):
    def refuse(received):
        return received.reply({"error": {"message": "Too long.", "code": 400}}, 400)

    running, _, _ = await pair(refuse, waits_for_blocks, SGLANG)
    reply = await running.chat(stream=stream)
    assert (reply.status, (await reply.json())["error"]["message"]) == (400, "Too long.")
    await until_idle(running)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hung_prefill_server_is_replaced_and_blamed(backend, proxy, stream):
    def decode(received):
        return (waits_for_blocks if len(d.requests) == 1 else answer)(received)

    hung = await backend("hung", script=lambda received: received.hang())
    p = await backend("p")
    d = await backend("d", script=decode)
    members = member(hung, "prefill", rack=1), member(p, "prefill", rack=2), member(d, "decode", rack=1)
    pool = split_pool(*members, pool={"ejection": {"failures": 1}}, **SGLANG)
    running = await proxy(pools={"default": pool}, timeouts={"first_token": "0.6s", "reply": "0.5s"})
    reply = await running.chat(stream=stream)
    assert (reply.status, reply.headers[PREFILL_HEADER]) == (200, "p")
    assert len(set(rooms(d))) == 2
    assert [running.endpoint(name).ejections for name in ("hung", "p", "d")] == [1, 0, 0]


async def test_a_decode_server_that_fails_is_replaced_with_a_new_prefill(backend, proxy):
    async def fail(received):
        await eventually(lambda: p.requests)
        await received.reply({"error": {"message": "Transfer failed.", "code": 500}}, 500)

    p = await backend("p")
    bad = await backend("bad", script=fail)
    good = await backend("good")
    members = member(p, "prefill"), member(bad), member(good)
    running = await proxy(pools={"default": split_pool(*members, pool={"scheduler": IN_ORDER}, **SGLANG)})
    assert await running.served_by() == "good"
    await until_idle(running)
    assert rooms(p) == rooms(bad) + rooms(good)


def test_every_queue_counts_once():
    gauges = {
        "num_running_reqs": 3,
        "num_prefill_inflight_queue_reqs": 2,
        "num_queue_reqs": 1,
        "num_grammar_queue_reqs": 4,
        "num_prefill_bootstrap_queue_reqs": 25,
        "num_decode_prealloc_queue_reqs": 120,
        "num_decode_transfer_queue_reqs": 80,
        "num_decode_host_receive_queue_reqs": 30,
    }
    lines = [
        f'sglang:{name}{{tp_rank="{rank}"}} {value}' for name, value in gauges.items() for rank in (0, 1)
    ]
    found = parse_engine_metrics("\n".join(lines).encode())
    assert (found.waiting, found.running) == (230, 5)


async def test_requests_that_wait_for_each_other_show_on_both_servers(sim, proxy):
    p = await sim("p", kv_connector="sglang", kv_role="producer")
    d = await sim("d", kv_connector="sglang", kv_role="consumer")
    d.model.ranks[0].halt(Ending.ABORTED)  # Its queue stands still, and it is not asleep.
    pool = split_pool(member(p, "prefill", port=p.transfer_port), member(d), **SGLANG)
    running = await proxy(pools={"default": pool})
    replies = asyncio.gather(*(running.chat(f"Hi {number}") for number in range(3)))
    endpoints = running.endpoint("p"), running.endpoint("d")
    await eventually(lambda: all(each.metrics and each.metrics.waiting == 3 for each in endpoints))
    d.model.wake()
    assert {reply.status for reply in await replies} == {200}


async def test_a_pool_with_no_prefill_server_falls_back(backend, proxy):
    d = await backend("d")
    spare = await backend("spare", models=["small"])
    pools = {"default": split_pool(member(d), **SGLANG), "spare": pool_of(spare)}
    running = await proxy(pools=pools, models={"m": {"pool": "default", "fallbacks": [{"name": "small"}]}})
    assert await running.served_by() == "spare"
    assert (rooms(d), rooms(spare)) == ([], [None])
