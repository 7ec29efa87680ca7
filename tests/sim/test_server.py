import asyncio
import json
import re
import sys
from pathlib import Path

import aiohttp
import anthropic
import openai
import pytest

from llmproxy.sim.server import SimServer, SimSettings
from tests.support.waiting import eventually

RECORDINGS = Path(__file__).parents[1] / "recordings" / "vllm"
HELLO = [{"role": "user", "content": "Say hello. " * 20}]


@pytest.fixture
async def url():
    server = SimServer(
        SimSettings(model="smol", loras=("sql",), speed=20, max_model_len=50_000, block_size=16)
    )
    yield await server.start("127.0.0.1", 0)
    await server.close()


@pytest.fixture
async def http(url):
    async with aiohttp.ClientSession(url) as session:
        yield session


@pytest.fixture
async def sdk(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


async def post(http, path, **body):
    return await (await http.post(path, json=body)).json()


async def metric(http, name):
    return float(re.search(rf"^vllm:{name}\S* (\S+)", await (await http.get("/metrics")).text(), re.M)[1])


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("chat", "/v1/chat/completions"),
        ("chat_stream", "/v1/chat/completions"),
        ("chat_stream_usage", "/v1/chat/completions"),
        ("completions_stream", "/v1/completions"),
        ("messages_stream", "/v1/messages"),
        ("responses_stream", "/v1/responses"),
        ("tokenize_chat", "/tokenize"),
        ("err_unknown_model_stream", "/v1/chat/completions"),
        ("err_malformed_json", "/v1/chat/completions"),
    ],
)
async def test_recorded_requests_get_the_recorded_status_and_events(http, name, path):
    recorded = (RECORDINGS / f"{name}.http").read_text()
    reply = await http.post(path, data=(RECORDINGS / f"{name}.request.json").read_bytes())
    events = re.compile(r'^event: \S+|^data: (?:\[DONE\])?|"finish_reason":"\w+"', re.M)
    assert reply.status == int(recorded.split()[1])
    # The recorded stream ran into its limit, for which vLLM has had an event of its own since 0.33.
    recorded = recorded.replace("event: response.completed", "event: response.incomplete")
    assert events.findall(await reply.text()) == events.findall(recorded)


async def test_a_repeated_prompt_reports_cached_tokens(sdk, http):
    first, second = [await sdk.chat.completions.create(model="smol", messages=HELLO) for _ in range(2)]
    assert first.choices[0].finish_reason == "stop"
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert (
        second.usage.prompt_tokens_details.cached_tokens == await metric(http, "prefix_cache_hits_total") > 0
    )


async def test_responses_are_stored_continued_and_cancelled(sdk):
    async with sdk.responses.stream(model="smol", input="Hello") as events:
        first = await events.get_final_response()
    assert (await sdk.responses.retrieve(first.id)).output_text == first.output_text != ""
    second = await sdk.responses.create(model="smol", input="More", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens
    slow = await sdk.responses.create(model="smol", input="Hi", background=True, max_output_tokens=40_000)
    assert (await sdk.responses.cancel(slow.id)).status == "cancelled"
    unstored = await sdk.responses.create(model="smol", input="Hi", store=False)
    with pytest.raises(openai.NotFoundError):
        await sdk.responses.retrieve(unstored.id)


async def test_the_anthropic_sdk_streams_and_counts(url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none") as client:
        async with client.messages.stream(model="smol", messages=HELLO, max_tokens=5) as events:
            message = await events.get_final_message()
        counted = await client.messages.count_tokens(model="smol", messages=HELLO)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (counted.input_tokens, 5)


async def test_routes_that_generate_nothing(sdk, http):
    assert len((await sdk.embeddings.create(model="smol", input=["a", "b"])).data) == 2
    assert (await sdk.audio.transcriptions.create(model="smol", file=("a.wav", b"RIFF" * 100))).text
    ranked = await post(http, "/v1/rerank", query="red fox", documents=["blue sky", "a red fox"], top_n=1)
    assert [result["index"] for result in ranked["results"]] == [1]
    scored = await post(http, "/score", text_1="fox", text_2=["fox"])
    assert scored["data"][0]["score"] == 1
    for path in ("/classify", "/pooling"):
        assert len((await post(http, path, input=["a", "b"]))["data"]) == 2
    tokens = (await post(http, "/tokenize", prompt="Grüße, world"))["tokens"]
    assert await post(http, "/detokenize", tokens=tokens) == {"prompt": "Grüße, world"}


@pytest.mark.parametrize(
    "body",
    [{"prompt": "word" * 50_000}, {"prompt": ""}, {"prompt": [-1]}, {"prompt": "a", "max_tokens": 0}, []],
)
async def test_bad_requests_get_400(http, body):
    reply = await http.post("/v1/completions", json=body)
    assert reply.status == (await reply.json())["error"]["code"] == 400


async def test_adapters_come_and_go(sdk, http):
    await http.post("/v1/load_lora_adapter", json={"lora_name": "law", "lora_path": "/law"})
    await http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"})
    assert [(card.id, card.parent) for card in (await sdk.models.list()).data] == [
        ("smol", None),
        ("law", "smol"),
    ]
    async with await sdk.completions.create(
        model="law", prompt="a", max_tokens=40_000, stream=True
    ) as events:
        await anext(events)
        assert 'running_lora_adapters="law"' in await (await http.get("/metrics")).text()


@pytest.mark.parametrize("stream", [True, False])
async def test_a_disconnect_aborts(url, http, stream):
    async def running(count):
        return await metric(http, "num_requests_running") == count

    call = asyncio.create_task(post_and_read(url, {"prompt": "a", "max_tokens": 49_000, "stream": stream}))
    await eventually(lambda: running(1))
    call.cancel()
    await eventually(lambda: running(0))
    assert await metric(http, "generation_tokens_total") < 49_000


async def post_and_read(url, body):
    async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
        await reply.read()


async def test_a_sleeping_server_sends_the_200_and_no_event_until_woken(http):
    await http.post("/sleep")
    reply = await http.post("/v1/chat/completions", json={"messages": HELLO, "stream": True})
    assert await (await http.get("/is_sleeping")).json() == {"is_sleeping": True}
    assert (reply.status, await metric(http, "num_requests_waiting"), reply.content.read_nowait()) == (
        200,
        1,
        b"",
    )
    await http.post("/wake_up")
    assert (await reply.read()).endswith(b"[DONE]\n\n")


async def test_the_command_asks_for_its_key_and_aborts_streams_on_sigterm():
    command = [sys.executable, "-m", "llmproxy.sim", "--port", "0", "--api-key", "key"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with aiohttp.ClientSession((await process.stdout.readline()).decode().split()[-1]) as http:
            assert [(await http.get(path)).status for path in ("/v1/models", "/health")] == [401, 200]
            body = {"messages": HELLO, "stream": True, "max_tokens": 50_000}
            reply = await http.post(
                "/v1/chat/completions", json=body, headers={"Authorization": "Bearer key"}
            )
            await reply.content.readline()
            process.terminate()
            *_, last, done = (await reply.read()).strip().split(b"\n\n")
        assert json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] == "abort"
        assert (done, await process.wait()) == (b"data: [DONE]", 0)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def test_metrics_show_offload_hits_and_preemptions_and_only_the_gpus_size(start_sim):
    sim = await start_sim(kv_tokens=320, offload_tokens=10_000)
    for letter in "aba":
        reply = await sim.post("/v1/completions", prompt=letter * 4 * 305, max_tokens=1)
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 304
    assert await metric(sim.http, "external_prefix_cache_queries_total") == 3 * 305
    assert await metric(sim.http, "external_prefix_cache_hits_total") == 304
    assert await metric(sim.http, "prefix_cache_hits_total") == 0
    assert 'kv_cache_size_tokens="320"' in await (await sim.http.get("/metrics")).text()

    await sim.http.post("/sleep")
    body = {"max_tokens": 200, "stream": True}
    replies = [await sim.http.post("/v1/completions", json={**body, "prompt": letter}) for letter in "cd"]
    await sim.http.post("/wake_up")
    await asyncio.gather(*(reply.read() for reply in replies))
    assert await metric(sim.http, "num_preemptions_total") == 1


async def test_a_background_response_that_is_replaced_stops_running(sim):
    for _ in range(3):
        await sim.post(
            "/v1/responses", input="Hi", request_id="same", background=True, max_output_tokens=40_000
        )
    assert (await (await sim.http.get("/load")).json())["server_load"] == 1
