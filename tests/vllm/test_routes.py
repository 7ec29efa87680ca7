"""The table of routes against what vLLM serves."""

import re

import pytest

from llmproxy.protocol.routes import NOT_FORWARDED, find_route
from tests.support.proxy import pool_of

DECLARED = re.compile(
    r"\w*(?:router|app)\.(get|post|put|patch|delete|websocket|api_route|add_api_route)\(\s*\"(/[^\"]*)\""
)
LOGGED = re.compile(r"Route: (/\S*), Methods: (\w+)")


def unknown(routes):
    def is_forwarded(method, path):
        route = find_route(re.sub(r"\{.*?}", "id", path))
        return route and method.upper() in route.methods

    return sorted(each for each in routes if each[1] not in NOT_FORWARDED and not is_forwarded(*each))


def test_every_route_that_a_server_lists_is_forwarded_or_excluded(vllm):
    routes = {(method, path) for path, method in LOGGED.findall(vllm.log)}
    assert ("POST", "/v1/chat/completions") in routes
    assert unknown(routes) == []


def test_every_route_in_vllms_source_is_forwarded_or_excluded(installation):
    """No one server has them all, since they depend on its flags and on its model's tasks."""
    files = installation.home.glob("venv/lib/*/site-packages/vllm/entrypoints/**/*.py")
    routes = {route for file in files for route in DECLARED.findall(file.read_text("utf-8"))}
    assert {("post", "/v1/rerank"), ("websocket", "/v1/realtime"), ("get", "/tokenizer_info")} <= routes
    assert unknown(routes) == []


async def test_no_excluded_route_reaches_a_server(vllm, relay, proxy):
    watched = await relay(vllm)
    gateway = await proxy(watched)
    for path in NOT_FORWARDED:
        for method in ("GET", "POST"):
            await gateway.http.request(method, path, json={"model": "m"}, headers={"X-Mark": "marked"})
    assert b"marked" not in watched.sent
    await gateway.chat(headers={"X-Mark": "marked"})
    assert b"marked" in watched.sent


async def test_a_remote_tokenizer_needs_no_model_with_one_pool(vllm, proxy):
    """These are the calls of lm-eval's `RemoteTokenizer`."""
    http = (await proxy(vllm)).http
    info = await (await http.get("/tokenizer_info", headers={"Content-Type": "application/json"})).json()
    assert info == await (await vllm.get("/tokenizer_info")).json()
    text = {"prompt": info["eos_token"], "add_special_tokens": False}
    tokens = (await (await http.post("/tokenize", json=text)).json())["tokens"]
    assert len(tokens) == 1
    assert (await (await http.post("/detokenize", json={"tokens": tokens})).json())["prompt"] == "<|im_end|>"


@pytest.mark.parametrize("name", ["a", "b"])
async def test_the_query_names_the_tokenizers_model_among_several_pools(vllm_pair, proxy, name):
    pools = {server.name: pool_of(server) for server in vllm_pair}
    gateway = await proxy(
        pools=pools, models={pool: {"pool": pool, "targets": [{"name": "m"}]} for pool in pools}
    )
    reply = await gateway.http.get("/tokenizer_info", params={"model": name})
    assert (reply.status, reply.headers["X-LLMProxy-Endpoint"]) == (200, name)


async def test_a_decision_is_the_servers_to_answer(vllm, proxy):
    """The rig has no probabilities to decide by, so the request is one that the server itself refuses."""
    body = {"model": "m", "input": "Hi", "questions": []}
    direct = await vllm.post("/v1/decisions", body)
    reply = await (await proxy(vllm)).http.post("/v1/decisions", json=body)
    assert (reply.status, reply.headers["X-LLMProxy-Endpoint"]) == (direct.status, "a")
    assert reply.status == (400 if "Route: /v1/decisions" in vllm.log else 404)
