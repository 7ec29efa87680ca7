"""On every route that computes: where its usage is, and what is estimated when it has none.

The bodies have the shapes that vLLM 0.36 declares.
"""

import json
from typing import NamedTuple

import aiohttp
import pytest

from llmproxy.protocol import routes
from tests.gateway.wire import replying
from tests.support.backend import DONE
from tests.tenants.teams import TEAM, auth, metered

TEXT = "word " * 800  # 1,000 tokens, by its size
IMAGE = "data:image/png;base64," + "A" * 400_000  # 1,024 tokens, as all media
IDS = [7] * 1000
PICTURE = {"type": "image_url", "image_url": {"url": IMAGE}}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": TEXT}, PICTURE]}]
ITEMS = [
    {
        "role": "user",
        "content": [{"type": "input_text", "text": TEXT}, {"type": "input_file", "file_data": IMAGE}],
    }
]
DOCUMENT = {"type": "document", "source": {"type": "base64", "data": "A" * 400_000}}

OLD = {
    "usage": {"prompt_tokens": 900, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
}
NEW = {"usage": {"input_tokens": 900, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}}}
ANTHROPIC = {"usage": {"input_tokens": 836, "output_tokens": 7, "cache_read_input_tokens": 64}}
POOLED = {"usage": {"prompt_tokens": 900, "total_tokens": 900}}
UNITS = {"input_tokens": 900.0, "output_tokens": 7.0}
COHERE = {"usage": {"billed_units": UNITS, "tokens": UNITS, "cached_tokens": 64.0}}
GENERATED, READ = (900, 64, 7), (900, 0, 0)


class Case(NamedTuple):
    path: str
    request: dict
    estimate: int  # Of its prompt.
    reply: dict = POOLED
    counted: tuple = READ  # The prompt's, the cached and the output tokens.


CASES = [
    Case("/v1/chat/completions", {"messages": MESSAGES}, 2024, OLD, GENERATED),
    Case("/v1/completions", {"prompt": IDS}, 1000, OLD, GENERATED),
    Case("/v1/completions", {"prompt_embeds": "A" * 400_000}, 1024, OLD, GENERATED),
    Case("/v1/messages", {"messages": [{"role": "user", "content": [DOCUMENT]}]}, 1024, ANTHROPIC, GENERATED),
    Case("/v1/responses", {"input": ITEMS}, 2024, NEW, GENERATED),
    Case("/v1/responses/compact", {"input": ITEMS}, 2024, NEW, GENERATED),
    Case("/v1/chat/completions/batch", {"messages": [MESSAGES] * 2}, 4048, OLD, GENERATED),
    Case("/cohere/v2/chat", {"messages": MESSAGES, "documents": [TEXT]}, 3024, COHERE, GENERATED),
    Case(
        "/inference/v1/generate",
        {"token_ids": IDS, "features": {"kwargs_data": {"image": ["A" * 400_000]}}},
        1000,
        OLD,
        GENERATED,
    ),
    Case("/v1/decisions", {"input": TEXT, "questions": [{"instructions": TEXT}]}, 2000, NEW, GENERATED),
    Case("/v1/systemone", {"state": TEXT, "images": [IMAGE], "audio": ["A" * 400_000]}, 3048, NEW, GENERATED),
    Case(
        "/generative_scoring",
        {"query": IDS, "items": [IDS, IDS], "label_token_ids": IDS},
        4000,
        OLD,
        GENERATED,
    ),
    Case("/v1/embeddings", {"input": [TEXT] * 90}, 90_000),
    Case("/v1/embeddings", {"input": [IDS] * 3}, 3000),
    Case("/v1/embeddings", {"input": ["word" * 10] * 5000}, 50_000),
    Case("/v1/embeddings", {"messages": MESSAGES}, 2024),
    Case(
        "/v2/embed",
        {"texts": [TEXT] * 90},
        90_000,
        {"meta": {"billed_units": {"input_tokens": 90_000, "image_tokens": 0}}},
        (90_000, 0, 0),
    ),
    Case(
        "/v2/embed",
        {"images": [IMAGE] * 2},
        2048,
        {"meta": {"billed_units": {"input_tokens": 0, "image_tokens": 900}}},
    ),
    Case("/pooling", {"input": TEXT}, 1000),
    Case("/classify", {"messages": MESSAGES}, 2024),
    Case("/score", {"text_1": TEXT, "text_2": [TEXT] * 3}, 6000),
    Case("/v1/score", {"queries": [TEXT] * 2, "documents": [TEXT] * 2}, 4000),
    Case("/rerank", {"query": TEXT, "documents": [TEXT] * 3}, 6000),
    Case("/v1/rerank", {"query": TEXT, "documents": {"content": [PICTURE]}}, 2024),
    Case("/v2/rerank", {"query": TEXT, "documents": [TEXT]}, 2000, {"usage": {"total_tokens": 900}}),
    Case("/v1/audio/speech", {"input": TEXT, "ref_audio": "A" * 400_000}, 2024, NEW, GENERATED),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.path} {'+'.join(case.request)}")


def columns(counted):
    return counted["prompt_tokens"], counted["cached_tokens"], counted["output_tokens"]


def test_the_table_has_every_route_that_computes():
    computing = {route.path for route in routes._ROUTES if route.computes}
    assert computing <= {case.path for case in CASES}


@each_case
async def test_the_reported_usage_is_counted_in_a_reply_of_any_size(with_admin, backend, case):
    gateway = await with_admin(server := await backend())
    for replies, filler in enumerate(([], [[0.123456] * 1000] * 100), 1):
        server.script = replying(200, {"data": filler, **case.reply})
        await (await gateway.http.post(case.path, json={"model": "m", **case.request})).read()
        counted = await metered(gateway, replies)
        assert columns(counted) == tuple(replies * tokens for tokens in case.counted)
        assert not counted["estimated_requests"]


@each_case
async def test_the_reservation_and_the_estimate_follow_the_text_and_not_the_media(with_admin, backend, case):
    server = await backend(script=replying(200, {}))
    gateway = await with_admin(server, auth=auth(tokens_per_day=200_000))
    reply = await gateway.http.post(case.path, json={"model": "m", **case.request}, headers=TEAM)
    reserved = 200_000 - int(reply.headers["x-ratelimit-remaining-tokens"])
    usual_output = 2 * 512  # The batch has two choices.
    assert case.estimate * 0.95 <= reserved <= case.estimate * 1.05 + usual_output
    assert (await metered(gateway))["prompt_tokens"] == pytest.approx(case.estimate, rel=0.05)


async def test_the_usage_follows_more_choices_than_an_outline_holds(with_admin, backend):
    choices = [{"text": "word " * 300, "finish_reason": "stop"}] * 1000
    gateway = await with_admin(await backend(script=replying(200, {"choices": choices, **OLD})))
    await (await gateway.http.post("/v1/completions", json={"model": "m", "prompt": "Hi"})).read()
    assert columns(await metered(gateway)) == GENERATED


async def test_embeddings_in_bytes_have_their_usage_in_a_header(with_admin, backend):
    headers = {"content-type": "application/octet-stream", "metadata": json.dumps(POOLED)}
    gateway = await with_admin(
        await backend(script=lambda received: received.reply(b"\1\2", headers=headers))
    )
    await gateway.http.post("/v1/embeddings", json={"model": "m", "input": "Hi", "encoding_format": "bytes"})
    assert columns(await metered(gateway)) == READ


@pytest.mark.parametrize(
    ("reply", "prompt"),
    [({"usage": {"type": "duration", "seconds": 600}}, 15_000), ({"duration": "60.2"}, 1500), ({}, 1025)],
)
async def test_a_transcription_is_counted_by_its_seconds_and_its_text(with_admin, backend, reply, prompt):
    gateway = await with_admin(await backend(script=replying(200, {"text": "the " * 100, **reply})))
    form = aiohttp.FormData({"model": "m"})
    form.add_field("file", b"\0" * 500_000, filename="talk.wav")
    await gateway.http.post("/v1/audio/transcriptions", data=form)
    assert columns(await metered(gateway)) == (prompt, 0, 100)


COHERE_WORD = {"type": "content-delta", "delta": {"message": {"content": {"text": " word"}}}}


@pytest.mark.parametrize(
    ("path", "events", "output"),
    [
        ("/cohere/v2/chat", [COHERE_WORD] * 30 + [{"type": "message-end", "delta": COHERE}], 7),
        ("/cohere/v2/chat", [COHERE_WORD] * 30, 30),
        ("/inference/v1/generate", [{"choices": [{"token_ids": [1, 2, 3]}]}] * 10, 30),
        ("/inference/v1/generate", [{"choices": [{"token_ids": [1]}]}, {"choices": [], **OLD}], 7),
        ("/v1/audio/transcriptions", [{"choices": [{"delta": {"content": " word"}}]}] * 30, 30),
        ("/v1/audio/transcriptions", [{"type": "transcript.text.done", **NEW}], 7),
    ],
)
async def test_the_streams_of_other_routes_are_counted(with_admin, backend, path, events, output):
    stream = [b"data: %b\n\n" % json.dumps(each).encode() for each in events]
    gateway = await with_admin(await backend(script=lambda received: received.stream(*stream, DONE)))
    await (await gateway.http.post(path, json={"model": "m", "stream": True})).read()
    assert (await metered(gateway))["output_tokens"] == output


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        ("/inference/v1/generate", {"max_tokens": 1, "sampling_params": {"max_tokens": 60, "n": 2}}),
        ("/v1/chat/completions/batch", {"max_tokens": 1, "max_completion_tokens": 60, "messages": [[], []]}),
        ("/cohere/v2/chat", {"max_tokens": 120}),
    ],
)
async def test_the_limit_that_the_engine_obeys_is_reserved(proxy, backend, path, limits):
    gateway = await proxy(await backend(), auth=auth(tokens_per_minute=100))
    reply = await gateway.http.post(path, json={"model": "m", **limits}, headers=TEAM)
    assert reply.status == 429 and "can never fit" in await reply.text()
