"""KV events and data-parallel ranks: what the proxy takes to be cached, against what the engine says."""

import json
import random

import pytest

from llmproxy.protocol.routes import find_route
from tests.support.waiting import eventually
from tests.vllm.servers import free_ports

KV_TOKENS = 8192
RANDOM = random.Random(0)
APIS = ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"]


@pytest.fixture(scope="module")
def ranked(installation):
    """A server of two ranks with small caches, which publishes its events."""
    port = free_ports(4)
    addresses = {"endpoint": f"tcp://*:{port}", "replay_endpoint": f"tcp://*:{port + 2}"}
    server = installation.launch(
        "ranked",
        *("--data-parallel-size", 2, "--api-server-count", 1, "--distributed-executor-backend", "uni"),
        *("--max-model-len", 4096),
        *("--kv-events-config", json.dumps({"enable_kv_cache_events": True, **addresses})),
        env={"DRY_KV_TOKENS": str(KV_TOKENS)},
    )
    yield server.wait()
    server.kill()


def new_prompt():
    """It has about 1,500 tokens, of the usual length."""
    return " ".join(RANDOM.choices(["red", "old", "the", "sky", "sea", "blue"], k=1500))


def body_for(path, text):
    if path == "/v1/responses":
        return {"model": "m", "input": text, "max_output_tokens": 2}
    prompt = (
        {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    )
    return {"model": "m", "max_tokens": 2, **prompt}


async def send(gateway, path, text, **members):
    """Gives the cached tokens that the proxy predicted, and those that the engine then reported."""
    names = ("llmproxy_predicted_cached_tokens_total", "llmproxy_reported_cached_tokens_total")
    before = [await gateway.metric(name) for name in names]
    reply = await gateway.http.post(path, json=body_for(path, text) | members)
    assert reply.status == 200, await reply.text()
    await reply.read()
    return [await gateway.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]


async def followed(proxy, server):
    gateway = await proxy(server)
    await eventually(lambda: gateway.endpoint("ranked").cache_source == "events")
    return gateway


async def until_events_come(gateway):
    await eventually(lambda: any(len(rank.mirror._marks) for rank in gateway.endpoint("ranked").ranks))


def is_pinned(path, version):
    return path != "/v1/responses" or version >= (0, 33)


async def test_each_rank_is_seen_with_its_own_cache(ranked, proxy):
    endpoint = (await followed(proxy, ranked)).endpoint("ranked")
    assert [rank.kv_tokens for rank in endpoint.ranks] == [KV_TOKENS] * 2


@pytest.mark.parametrize("path", APIS)
async def test_a_prompt_returns_to_the_rank_that_has_it(ranked, relay, vllm_version, proxy, path):
    """Left to itself, vLLM gives idle ranks turns, so the second request would miss."""
    watched = await relay(ranked)
    gateway = await proxy(watched, pool={"kv_events": False})
    text = new_prompt()
    assert await send(gateway, path, text) == [0, 0]
    hits = [(await send(gateway, path, text))[1] for _ in range(3)]
    if is_pinned(path, vllm_version):
        assert min(hits) > 1400
    else:
        assert b"X-data-parallel-rank" not in watched.sent


@pytest.mark.parametrize("path", APIS)
async def test_the_rank_header_is_obeyed_where_the_table_says(ranked, vllm_version, path):
    reply = await ranked.post(path, body_for(path, "Hi"), headers={"X-data-parallel-rank": "2"})
    is_obeyed = vllm_version >= find_route(path).obeys_rank_header_since
    assert reply.status == (400 if is_obeyed else 200)


@pytest.mark.parametrize("path", APIS)
async def test_events_make_a_prediction_exact_and_show_what_others_evict(ranked, vllm_version, proxy, path):
    gateway = await followed(proxy, ranked)
    text = new_prompt()
    await send(gateway, path, text)
    if not is_pinned(path, vllm_version):
        # The server chooses one of its two ranks, so half of the prompt is expected.
        assert 600 < (await send(gateway, path, text))[0] < 900
        return
    await until_events_come(gateway)
    predicted, reported = await send(gateway, path, text)
    assert predicted == reported > 1400

    for rank in "01" * 7:
        await ranked.post(APIS[0], body_for(APIS[0], new_prompt()), headers={"X-data-parallel-rank": rank})
    assert await send(gateway, path, text) == [0, 0]


async def test_a_conversation_is_predicted_to_within_a_block_of_64_tokens(ranked, proxy):
    gateway = await followed(proxy, ranked)
    messages = [{"role": "user", "content": new_prompt()[:3000]}]
    await send(gateway, APIS[0], "", messages=messages)
    await until_events_come(gateway)
    for _ in range(6):
        messages += [{"role": role, "content": new_prompt()[:400]} for role in ("assistant", "user")]
        predicted, reported = await send(gateway, APIS[0], "", messages=messages)
        assert abs(predicted - reported) <= 64 < reported
