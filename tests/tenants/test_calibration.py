"""Estimates learn from an engine's tokenizer when no reply reports usage."""

import pytest

from llmproxy.protocol.prompt import read_prompt
from llmproxy.protocol.routes import Api
from llmproxy.tenants.estimates import ModelEstimates
from tests.support.backend import DONE, event
from tests.support.waiting import eventually
from tests.tenants.teams import TEAM, auth, metered

VLLM = [{"id": "m", "owned_by": "vllm"}]


def tokenizing(tokenize):
    async def script(received):
        if received.target == "/tokenize":
            return await tokenize(received)
        return await received.stream(event("Hi", "stop"), DONE)

    return script


async def two_bytes_a_token(received):
    await received.reply({"count": len(received.json["messages"][0]["content"]) // 2 + 30})


def asked(server):
    return [received for received in server.requests if received.target == "/tokenize"]


async def test_estimates_learn_from_streams_without_usage(with_admin, backend):
    server = await backend(script=tokenizing(two_bytes_a_token), models=VLLM)
    gateway = await with_admin(server, auth=auth(), metering={"exact": False})
    for number, words in enumerate((1, 200, 50, 400, 2, 300) * 3, 1):
        await gateway.chat("hallo " * words, headers=TEAM, stream=True)
        before = await metered(gateway, number)
    # A client that asks for usage has no prompt counted, so this one is a pure estimate.
    await gateway.chat("hallo " * 250, headers=TEAM, stream=True, stream_options={"include_usage": True})
    after = await metered(gateway, 19)
    assert after["prompt_tokens"] - before["prompt_tokens"] == pytest.approx(780, rel=0.1)
    assert server.requests[0].body == server.requests[1].body


@pytest.mark.parametrize("answer", ["none", "404", "nonsense"])
async def test_a_tokenizer_that_does_not_work_is_left_alone(with_admin, backend, answer):
    async def tokenize(received):
        if answer == "none":
            await received.hang()
        await received.reply({"count": "many"}, 404 if answer == "404" else 200)

    server = await backend(script=tokenizing(tokenize), models=VLLM)
    gateway = await with_admin(server, auth=auth(), metering={"exact": False})
    for _ in range(5):
        assert (await gateway.chat(headers=TEAM, stream=True)).status == 200
    assert (await metered(gateway, 5))["prompt_tokens"] > 0
    await eventually(lambda: asked(server))
    assert len(asked(server)) == 1


@pytest.mark.parametrize(
    ("models", "metering"),
    [(["m"], {}), (VLLM, {"calibrate": False}), (VLLM, {"exact": True})],
    ids=["another server", "turned off", "exact"],
)
async def test_no_prompt_is_counted_where_that_is_not_wanted(with_admin, backend, models, metering):
    server = await backend(script=tokenizing(two_bytes_a_token), models=models)
    gateway = await with_admin(server, auth=auth(), metering=metering)
    await gateway.chat(headers=TEAM, stream=True)
    await metered(gateway)
    assert [received.target for received in server.requests] == ["/v1/chat/completions"]


def test_one_keys_language_does_not_skew_anothers_estimate():
    def prompt(words):
        return read_prompt({"messages": [{"role": "user", "content": "hallo " * words}]}, Api.CHAT, 0)

    estimates = ModelEstimates()
    tokens_per_word = {"english": 1.3, "german": 2.4}
    for words in (5, 200, 50, 400) * 4:
        for key, ratio in tokens_per_word.items():
            estimates.observe_prompt(key, prompt(words), round(words * ratio) + 10)
    for key, ratio in tokens_per_word.items():
        assert estimates.prompt_tokens(key, prompt(300)) == pytest.approx(300 * ratio + 10, rel=0.1)
