"""The endings of responses that real vLLM cannot be brought to give on demand."""

import json

import pytest

from tests.gateway.wire import replying, resetting

PIECES = ["<eos>", "Hi", " there", "<", "eos>", " "]
ONCE = {"attempts": 1}


def listing(owner="vllm"):
    return replying(200, {"data": [{"id": "m", "owned_by": owner}]})


def engine(text, tokens, detokenize=None, **fields):
    """It answers as vLLM does, with the tokens of `PIECES`."""

    async def script(received):
        if received.target == "/detokenize":
            prompt = "".join(PIECES[each] for each in received.json["tokens"]).lstrip(" ")
            return await (detokenize or replying(200, {"prompt": prompt}))(received)
        response = {
            "id": "r",
            "status": "completed",
            "input_messages": None,
            "output_messages": None,
        } | fields
        if received.json.get("enable_response_messages"):
            response["input_messages"] = fields.get("input_messages", [])
            response["output_messages"] = [{"message": text, "tokens": tokens}]
        body = json.dumps(response, separators=(",", ":")).encode()
        return await received.reply(body, headers={"content-type": "application/json"})

    return script


async def create(gateway):
    return await gateway.http.post("/v1/responses", json={"model": "m", "input": "Hi"})


@pytest.mark.parametrize(
    ("script", "status"),
    [
        pytest.param(engine("Hi there", [1, 2, 0]), 200, id="a stop token"),
        pytest.param(engine("Hi there", [1, 2]), 502, id="no stop token"),
        pytest.param(engine("Hi ", [1, 5]), 502, id="a space that has no text by itself"),
        pytest.param(engine("Hi<eos>", [1, 3, 4, 0]), 200, id="a stop token spelled out, and then said"),
        pytest.param(engine("Hi", [1, 0], resetting), 502, id="a server that has gone"),
        pytest.param(engine("Hi", [1, 0], replying(404)), 200, id="no route to detokenize"),
        pytest.param(engine("Hi", [], status="cancelled"), 502, id="gpt-oss"),
    ],
)
async def test_what_is_whole(backend, proxy, script, status):
    gateway = await proxy(await backend(script=script, models=listing()), retries=ONCE)
    assert (await create(gateway)).status == status


async def test_a_stop_token_is_looked_up_once(backend, proxy):
    server = await backend(script=engine("Hi", [1, 0]), models=listing())
    gateway = await proxy(server)
    for _ in range(3):
        await create(gateway)
    assert [received.target for received in server.requests].count("/detokenize") == 1


async def test_a_clients_json_is_not_taken_for_the_messages(backend, proxy):
    echo = [{"a": 1, "input_messages": [], "output_messages": []}]
    gateway = await proxy(await backend(script=engine("Hi", [1, 0], input_messages=echo), models=listing()))
    expected = {"id": "r", "status": "completed", "input_messages": None, "output_messages": None}
    assert await (await create(gateway)).json() == expected


@pytest.mark.parametrize(("owner", "is_external"), [("vllm", True), ("sglang", False), ("llamacpp", False)])
async def test_only_our_own_vllm_is_asked_for_tokens(backend, proxy, owner, is_external):
    server = await backend(script=engine("Hi", [1]), models=listing(owner))
    gateway = await proxy(server, pool={"external": is_external}, models={"m": {"pool": "default"}})
    assert (await create(gateway)).status == 200
    assert [received.json for received in server.requests] == [{"model": "m", "input": "Hi"}]
