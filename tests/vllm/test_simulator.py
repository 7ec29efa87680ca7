"""The simulator and real vLLM get the same requests, and must answer with the same shapes.

A shape is every member that is not null, with its type, or with its value if that tells replies apart.
The simulator follows the newest release, so what the oldest does otherwise is spelled out.
"""

import asyncio
import json
from functools import partial
from itertools import groupby

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from llmproxy.protocol.engine_metrics import parse_engine_metrics
from llmproxy.sim.server import SimServer, SimSettings

CHAT, COMPLETIONS, MESSAGES, RESPONSES = APIS = tuple(
    f"/v1/{name}" for name in ("chat/completions", "completions", "messages", "responses")
)
CONTEXT = 4096
FLAGS = ("--enable-lora", "--enable-tokenizer-info-endpoint", "--max-model-len", CONTEXT)
# A reply lasts long enough that vLLM, which merges the tokens of a busy moment, sends it in several events.
ENV = {"DRY_STEP_MS": "5", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
QUESTION = "Go on. [[n=40]]"
TELLING = {
    "code",
    "finish_reason",
    "object",
    "owned_by",
    "param",
    "reason",
    "role",
    "status",
    "stop_reason",
    "type",
}
NOT_SIMULATED = {
    *("system_fingerprint", "permission", "completion_tokens_details", "created_cache_tokens"),
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "service_tier", "truncation"),
    *("cache_write_tokens", "tool_output_tokens"),
}
# By route, and by whether it streams. None stands for a member that vLLM 0.32 lacks.
OLD_WORDS = {
    (MESSAGES, False): {
        ".error.type=invalid_request_error": ".error.type=BadRequestError",
        ".error.type=not_found_error": ".error.type=NotFoundError",
        ".error.type=api_error": ".error.type=InternalServerError",
    },
    (MESSAGES, True): {
        ".error.type=invalid_request_error": ".error.type=internal_error",
        ".error.type=api_error": ".error.type=internal_error",
        ".message.usage.cache_read_input_tokens: int": None,
        ".message.usage.cache_creation_input_tokens: int": None,
    },
    (RESPONSES, False): {".output[].status=incomplete": ".output[].status=completed"},
    (RESPONSES, True): {
        "event: response.incomplete": "event: response.completed",
        ".type=response.incomplete": ".type=response.completed",
        ".item.status=incomplete": ".item.status=completed",
        ".response.output[].status=incomplete": ".response.output[].status=completed",
    },
}


@pytest.fixture(scope="module")
def real(installation):
    """Like the simulator, it has no parsers, and it stores responses."""
    server = installation.launch("real", *FLAGS, env=ENV, parsers=False).wait()
    yield server
    server.kill()


@pytest.fixture
async def start_sim():
    started = []

    async def start(**settings):
        given = {"max_model_len": CONTEXT, "enable_tokenizer_info_endpoint": True, "speed": 5, **settings}
        started.append(server := SimServer(SimSettings(model="m", **given)))
        server.url = await server.start()
        return server

    yield start
    for server in started:
        await server.close()


@pytest.fixture
async def sim(start_sim):
    return await start_sim()


def body_for(path, text=QUESTION, limit=None, **members):
    key = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    content = {key: text} if key else {"messages": [{"role": "user", "content": text}]}
    limits = {"max_output_tokens" if path == RESPONSES else "max_tokens": limit} if limit else {}
    return {"model": "m", **content, **limits, **members}


def members_of(value, path="", name=""):
    if isinstance(value, dict):
        for key in value.keys() - NOT_SIMULATED:
            yield from members_of(value[key], f"{path}.{key}", key)
    elif isinstance(value, list):
        for item in value:
            yield from members_of(item, f"{path}[]", name)
    elif value is not None:
        yield f"{path}={value}" if name in TELLING else f"{path}: {type(value).__name__}"


def shape_of_event(block):
    *name, data = block.split("\n")
    data = data.removeprefix("data: ")
    return {*name, *(members_of(json.loads(data)) if data.startswith("{") else [data])}


def shape_of_reply(text):
    """Gives a stream's events with runs of like ones as one. A body is one event."""
    return [event for event, _ in groupby(map(shape_of_event, text.strip().split("\n\n")))]


async def ask(server, path, body=None, when_streaming=None, **options):
    """Gives the status and the text. It awaits `when_streaming` once the reply's text has begun."""
    method = "GET" if body is None and "data" not in options else "POST"
    received = b""
    async with aiohttp.request(method, server.url + path, json=body, **options) as reply:
        try:
            async for piece in reply.content.iter_any():
                received += piece
                if when_streaming and received.count(b"\n\n") > 6:
                    await when_streaming()
                    when_streaming = None
        except aiohttp.ClientPayloadError:
            received += b"broken"
    return reply.status, received.decode()


async def fetch(server, path, body=None):
    status, text = await ask(server, path, body)
    assert status == 200, text
    return json.loads(text)


def answer_of(reply):
    status, text = reply
    return [{status}, *shape_of_reply(text)]


def as_the_oldest_answers(path, answer):
    """Rewrites the simulator's answer into what vLLM 0.32 says."""
    is_stream = any("event: " in str(word) for event in answer for word in event)
    if path == MESSAGES and is_stream:
        is_cut = "event: error" in answer[-1]
        answer = [event for event in answer if not (is_cut and "event: content_block_stop" in event)]
    renamed = OLD_WORDS.get((path, is_stream), {})
    return [{renamed.get(word, word) for word in event} - {None} for event in answer]


@pytest.fixture
def is_oldest(vllm_version):
    return vllm_version < (0, 33)


@pytest.fixture
def compare(is_oldest):
    """Asserts that the simulator's reply and vLLM's agree, in their status and event by event."""

    def check(path, simulated, seen):
        expected = answer_of(simulated)
        assert answer_of(seen) == (as_the_oldest_answers(path, expected) if is_oldest else expected)

    return check


@pytest.fixture
def agree(sim, real, compare):
    """Sends one request to both, compares the replies, and gives their status."""

    async def check(path, body=None, **options):
        replies = await asyncio.gather(*(ask(server, path, body, **options) for server in (sim, real)))
        compare(path, *replies)
        return replies[0][0]

    return check


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "members"),
    [
        (CHAT, {}),
        (CHAT, {"limit": 40, "return_token_ids": True}),
        (COMPLETIONS, {"limit": 40, "return_token_ids": True}),
        (MESSAGES, {"limit": 40}),
        (RESPONSES, {"enable_response_messages": True}),
        (RESPONSES, {"limit": 40}),
    ],
)
async def test_replies(agree, path, members, stream):
    body = body_for(path, stream=stream, **members)
    if stream and path in (CHAT, COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
    assert await agree(path, body) == 200


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize(
    "members",
    [
        {"model": "other"},
        {"model": "other", "stream": True},
        {"model": 7},
        {"text": "word " * CONTEXT},
        {"min_tokens": 9},
        {"cache_salt": "a/b"},
        {"cache_salt": ""},
    ],
    ids=lambda members: str(members)[:36],
)
async def test_refusals(agree, real, is_oldest, path, members):
    body = body_for(path, limit=8, **members)
    if is_oldest and "min_tokens" in members and path in (MESSAGES, RESPONSES):
        assert (await ask(real, path, body))[0] == 200, "it ignores the member"
    else:
        assert await agree(path, body) in (400, 404)


@pytest.mark.parametrize("path", APIS)
async def test_a_body_that_is_not_json(agree, path):
    options = {"data": "{", "headers": {"Content-Type": "application/json"}}
    assert await agree(path, **options) == 400


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_rank_that_the_server_lacks(agree, real, is_oldest, path, stream):
    body = body_for(path, limit=8, stream=stream)
    headers = {"X-data-parallel-rank": "3"}
    if is_oldest and path == RESPONSES:
        assert "output_text" in (await ask(real, path, body, headers=headers))[1], "it ignores the header"
    else:
        assert await agree(path, body, headers=headers) == (200 if stream else 400)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((path, None) for path in ("/health", "/ping", "/version", "/load", "/is_sleeping", "/v1/models")),
        ("/kv_event_sources", None),
        ("/v1/nothing", None),
        ("/v1/responses/nothing", None),
        ("/reset_prefix_cache", {}),
        ("/tokenize", body_for(CHAT)),
        ("/tokenize", body_for(COMPLETIONS)),
        ("/detokenize", {"tokens": [97]}),
        ("/v1/messages/count_tokens", body_for(MESSAGES)),
        (CHAT, {"model": "m"}),
        (CHAT, body_for(CHAT, stream_options={"include_usage": True})),
        (MESSAGES, body_for(MESSAGES)),
        (RESPONSES, body_for(RESPONSES, previous_response_id="nothing")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_other_requests(agree, path, body):
    await agree(path, body)


async def test_the_tokenizer_names_its_special_tokens(sim, real):
    simulated, described = [await fetch(server, "/tokenizer_info") for server in (sim, real)]
    assert set(members_of(simulated)) <= set(members_of(described))


async def test_sleep(agree, real, is_oldest):
    async def readiness():
        return (await ask(real, "/health_generate"))[0] if is_oldest else await agree("/health_generate")

    try:
        await agree("/sleep", {})
        assert (await agree("/health"), await readiness()) == (200, 404 if is_oldest else 503)
    finally:
        await agree("/wake_up", {})
    assert await readiness() == (404 if is_oldest else 200)


async def test_adapters(agree, sim, real, adapter_path):
    adapter = {"lora_name": "sql", "lora_path": adapter_path}
    loads = adapter, adapter, adapter | {"load_inplace": True}
    assert [await agree("/v1/load_lora_adapter", body) for body in loads] == [200, 400, 200]
    for server in (sim, real):
        _, card = (await fetch(server, "/v1/models"))["data"]
        assert (card["id"], card["root"], card["parent"]) == ("sql", adapter_path, "m")
    assert await agree(CHAT, body_for(CHAT, limit=2, model="sql")) == 200
    assert [await agree("/v1/unload_lora_adapter", adapter) for _ in range(2)] == [200, 404]


@pytest.mark.parametrize("path", APIS)
async def test_an_abort(sim, real, compare, path):
    body = body_for(path, "[[n=2000]]", limit=2000, stream=True, enable_response_messages=True)
    replies = [
        await ask(each, path, body, partial(fetch, each, "/abort_requests", {})) for each in (sim, real)
    ]
    compare(path, *replies)


async def test_an_engine_that_dies(start_sim, start_vllm, compare):
    async def endings(server, kill):
        async def wait_for_the_others():
            if await streaming.wait() == 0:
                await kill()

        streaming = asyncio.Barrier(len(APIS))
        bodies = [(path, body_for(path, "[[n=2000]]", limit=2000)) for path in APIS]
        whole = [ask(server, *each) for each in bodies]
        streams = [ask(server, path, body | {"stream": True}, wait_for_the_others) for path, body in bodies]
        return await asyncio.gather(*whole, *streams)

    sim = await start_sim(on_sigterm="kill")
    real = await start_vllm("doomed", parsers=False)
    simulated = await endings(sim, sim.close)
    seen = await endings(real, lambda: asyncio.to_thread(real.engine.kill))
    for each in zip(APIS * 2, simulated, seen, strict=True):
        compare(*each)


async def test_a_final_message_is_continued_and_ids_are_ignored(sim, real, vllm_version):
    # Qwen3's template writes an empty thought before a final message, and before a reply with no thinking.
    chat = body_for(CHAT, chat_template_kwargs={"enable_thinking": False}, return_token_ids=True)
    for server in (sim, real):
        uncut = await fetch(server, CHAT, chat)
        (choice,) = uncut["choices"]
        head = (await fetch(server, "/detokenize", {"tokens": choice["token_ids"][:7]}))["prompt"]
        rest = choice["message"]["content"].removeprefix(head)
        turns = [*chat["messages"], {"role": "assistant", "content": head}]
        continuing = {"messages": turns, "continue_final_message": True, "add_generation_prompt": False}
        assert (await fetch(server, CHAT, chat | continuing))["choices"][0]["message"]["content"] == rest

        items = [turns[0], turns[1] | {"status": "incomplete"}]
        response = await fetch(server, RESPONSES, {"input": items})
        assert response["output"][0]["content"][0]["text"] == rest

        ids = {"prompt_token_ids": uncut["prompt_token_ids"] + choice["token_ids"][:7]}
        again = await fetch(server, CHAT, chat | {"kv_transfer_params": ids})
        takes_ids = server is real and vllm_version < (0, 36)
        assert again["choices"][0]["message"]["content"] == (rest if takes_ids else head + rest)


@pytest.mark.parametrize("limit", [None, 5])
async def test_only_a_natural_ending_has_a_last_token_without_text(sim, real, limit):
    for server in (sim, real):
        response = await fetch(
            server, RESPONSES, body_for(RESPONSES, limit=limit, enable_response_messages=True)
        )
        (said,) = response["output_messages"]
        written = (await fetch(server, "/detokenize", {"tokens": said["tokens"]}))["prompt"]
        stop_token = "" if limit else (await fetch(server, "/tokenizer_info"))["eos_token"]
        assert written == said["message"] + stop_token
        assert len(said["tokens"]) == response["usage"]["output_tokens"]


async def test_a_hit_is_whole_blocks_under_one_salt(sim, real, is_oldest):
    for server in (sim, real):
        body = body_for(COMPLETIONS, list(range(1000, 1120)), limit=1)
        replies = [await fetch(server, COMPLETIONS, body | {"cache_salt": salt}) for salt in "aab"]
        hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
        has_small_blocks = server is real and is_oldest
        assert hits == [0, 112 if has_small_blocks else 64, 0]


async def test_every_simulated_series_is_one_of_vllms(start_sim, real):
    def series(page):
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        telling = ("finished_reason", "sleep_state", "source")
        return {
            (sample.name, label, value if label in telling else "")
            for sample in samples
            for label, value in {"": "", **sample.labels}.items()
        }

    servers = await start_sim(loras=("sql",)), real
    for server in servers:
        await fetch(server, CHAT, body_for(CHAT, limit=3))
    simulated, seen = [(await ask(server, "/metrics"))[1] for server in servers]
    assert series(simulated) - series(seen) == set()
    for page in (simulated, seen):
        read = parse_engine_metrics(page.encode())
        assert read.kv_tokens and read.max_adapters and read.work and read.cache_queries and read.started_at
        assert read.first_tokens and read.output_seconds
