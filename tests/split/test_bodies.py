"""What each leg is sent."""

import json

import pytest

from llmproxy.protocol.body import read_body
from llmproxy.protocol.routes import Api, find_route
from tests.split.rig import PREFILL_HEADER, body_for, cold, parameters, results
from tests.support.recordings import PATHS, RECORDINGS, recorded

FOREIGN = {"do_remote_prefill": True, "remote_host": "elsewhere.invalid"}


@pytest.mark.parametrize("api", PATHS)
async def test_the_legs_are_those_that_real_servers_were_sent(pair, api):
    reply = recorded(f"vllm/split/{api}_prefill")
    sent = json.loads((RECORDINGS / f"vllm/split/{api}_prefill.request.json").read_text())["body"]
    sent["model"] = "m"
    if api is Api.RESPONSES:
        sent["store"] = False
    limit = "max_output_tokens" if api is Api.RESPONSES else "max_tokens"
    original = {**sent, limit: 10}
    del original["kv_transfer_params"], original["stream"]
    running, p, d = await pair(reply, split={"min_uncached": 10})

    answered = await running.http.post(PATHS[api], json=original)

    assert answered.status == 200
    assert (answered.headers[PREFILL_HEADER], answered.headers["X-LLMProxy-Endpoint"]) == ("p", "d")
    assert [each.json for each in p.requests] == [sent]
    given = json.loads(reply.body)["kv_transfer_params"]
    assert [each.json for each in d.requests] == [{**original, "kv_transfer_params": given}]
    assert p.requests[0].headers["X-Request-Id"] == d.requests[0].headers["X-Request-Id"]


async def test_only_the_members_that_must_change_do(pair):
    running, p, d = await pair()
    kept = (
        b'{ "model":"m", "seed": 123456789012345678901234567890, "top_p": 1.0e0, "prompt": "%b"'
        % cold().encode()
    )
    rest = b', "stream": true, "stream_options": {"include_usage": true}'
    rest += b', "min_tokens": 5, "max_completion_tokens": 9'

    await (await running.http.post("/v1/completions", data=kept + rest + b" }")).read()

    assert p.requests[0].body.startswith(
        kept + b', "stream": false, "max_completion_tokens": 1,"max_tokens":1,'
    )
    assert d.requests[0].body.startswith(kept + rest + b',"kv_transfer_params":')


async def test_a_response_is_not_left_in_the_prefill_servers_store(pair):
    running, p, d = await pair()
    await running.http.post("/v1/responses", json=body_for(Api.RESPONSES, cold()))
    assert p.requests[0].json["store"] is False
    assert "store" not in d.requests[0].json


UNSPLIT = [
    (Api.CHAT, {"n": 2}),
    (Api.CHAT, {"n": "2"}),
    (Api.CHAT, {"use_beam_search": "yes"}),
    (Api.CHAT, {"prompt_logprobs": 0}),
    (Api.COMPLETIONS, {"prompt": [cold(), cold()]}),
    (Api.COMPLETIONS, {"echo": True, "logprobs": 0}),
    (Api.CHAT, {"truncate_prompt_tokens": -1}),
    (Api.RESPONSES, {"truncation": "auto"}),
    (Api.RESPONSES, {"store": True}),
    (Api.RESPONSES, {"background": True}),
    (Api.RESPONSES, {"previous_response_id": "resp_1", "store": False}),
    (Api.RESPONSES, {"tools": [{"type": "code_interpreter"}]}),
]


async def test_requests_that_cannot_be_split_pass_untouched(pair):
    running, p, d = await pair()
    requests = [(PATHS[api], body_for(api, cold(), **members)) for api, members in UNSPLIT]
    requests.append(("/v1/embeddings", {"model": "m", "input": cold()}))
    for path, body in requests:
        data = json.dumps(body, indent=1).encode()
        reply = await running.http.post(path, data=data)
        assert (reply.status, d.requests[-1].body) == (200, data)
        assert PREFILL_HEADER not in reply.headers
    assert not p.requests
    assert await results(running) == {"unsupported": len(requests)}


@pytest.mark.parametrize(
    ("api", "members"),
    [
        (Api.CHAT, {"n": 1, "logprobs": True, "prompt_logprobs": None, "use_beam_search": False}),
        (Api.CHAT, {"echo": True, "logprobs": False}),
        (Api.COMPLETIONS, {"prompt": [1, 2, 3], "logprobs": 2}),
        (
            Api.RESPONSES,
            {"store": False, "background": False, "tools": [{"type": "function"}, 7, {"type": []}]},
        ),
    ],
)
def test_members_that_only_look_like_obstacles_are_none(api, members):
    body = json.dumps(body_for(api, "Hi", **members)).encode()
    assert read_body(body, "", find_route(PATHS[api])).split_terms.obstacle == ""


async def test_a_clients_own_parameters_never_reach_an_engine(pair):
    running, p, d = await pair()
    foreign = json.dumps(FOREIGN)
    smuggled = [
        f'"kv_transfer_params": {foreign}',
        f'"kv_transfer_params": {foreign}, "kv_transfer_params": null',
        f'"kv_transfer_params": {foreign}, "n": 2, "kv_transfer_params": {foreign}',
        f'"kv\\u005ftransfer_params": {foreign}',
        '"vllm_xargs": {"kv_transfer_params": "elsewhere.invalid", "kept": 1}',
        f'"sampling_params": {{"extra_args": {{"kv_transfer_params": {foreign}}}}}',
        '"ec_transfer_params": {"peer_host": "elsewhere.invalid"}',
        '"bootstrap_host": "elsewhere.invalid", "bootstrap_room": 1',
    ]
    for members in smuggled:
        for path in ("/v1/completions", "/inference/v1/generate", "/v1/completions/render"):
            for text, encoding in (("Hi", "utf-8"), (cold(), "utf-8"), ("Hi", "utf-8-sig")):
                body = f'{{"model": "m", {members}, "prompt": "{text}"}}'.encode(encoding)
                assert (await running.http.post(path, data=body)).status == 200
    assert p.requests
    for received in p.requests + d.requests:
        assert "elsewhere" not in received.body.decode(json.detect_encoding(received.body))
    assert {"kept": 1} in [received.json.get("vllm_xargs") for received in d.requests]


async def test_a_pool_without_split_passes_a_clients_parameters_on(proxy, backend):
    server = await backend()
    await (await proxy(server)).chat(kv_transfer_params=FOREIGN)
    assert parameters(server) == [FOREIGN]


async def test_a_body_that_is_edited_in_a_worker_is_split_too(pair):
    running, _, d = await pair()
    reply = await running.chat("word " * 500_000, kv_transfer_params=FOREIGN)
    assert reply.headers[PREFILL_HEADER] == "p"
    assert parameters(d)[0]["remote_host"] == "127.0.0.1"
