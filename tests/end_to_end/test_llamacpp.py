"""The official SDKs, through `llmproxy serve`, to two real llama.cpp servers running SmolLM2."""

import json
import subprocess

import aiohttp
import anthropic
import openai
import pytest

from tests.gateway.wire import IN_ORDER
from tests.resume.streams import split_events
from tests.support import llamacpp
from tests.support.programs import free_port
from tests.support.proxy import pool_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("llamacpp"), pytest.mark.timeout(300)]

MODEL = "smol"
QUESTIONS = ("The capital of France is?", "And of Italy?", "And of Spain?")


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Each server's process, by the name that the proxy gives its endpoint."""
    folder, processes = tmp_path_factory.mktemp("llamacpp"), {}
    for port in (free_port(), free_port()):
        with (folder / f"{port}.log").open("w") as log:
            command = llamacpp.command(port, MODEL)
            processes[f"127.0.0.1:{port}"] = subprocess.Popen(command, stdout=log, stderr=log)
    yield processes
    for process in processes.values():
        process.kill()
        process.wait()


@pytest.fixture
async def gateway(engines, serve):
    client = await serve("--backend", *engines)

    async def both_ready():
        assert all(process.poll() is None for process in engines.values()), "llama-server ended"
        return await client.metric("llmproxy_ready_endpoints") == 2

    await eventually(both_ready, timeout=120)
    return client


async def tokens_generated(engines):
    """By each engine's own count, so that the proxy's header is not the only witness."""
    counts = {}
    async with aiohttp.ClientSession() as http:
        for name in engines:
            page = await (await http.get(f"http://{name}/metrics")).text()
            counts[name] = float(page.partition("\nllamacpp:tokens_predicted_total ")[2].split()[0])
    return counts


async def test_a_streamed_openai_conversation_stays_on_one_server(gateway, engines):
    before, messages, headers, endpoints = await tokens_generated(engines), [], {}, []
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused") as client:
        assert [model.id async for model in client.models.list()] == [MODEL]
        for question in (*QUESTIONS, "Thanks.", "Bye."):
            messages.append({"role": "user", "content": question})
            stream = await client.chat.completions.create(
                model=MODEL,
                messages=messages,
                stream=True,
                max_tokens=10,
                temperature=0,
                extra_headers=headers,
            )
            pieces = [chunk.choices[0].delta.content or "" async for chunk in stream]
            assert sum(map(bool, pieces)) > 1
            messages.append({"role": "assistant", "content": "".join(pieces)})
            minted = headers.setdefault("Session-ID", stream.response.headers["Session-ID"])
            assert stream.response.headers["Session-ID"] == minted
            endpoints.append(stream.response.headers["X-LLMProxy-Endpoint"])

    assert "Paris" in messages[1]["content"]
    assert "Rome" in messages[3]["content"]
    after = await tokens_generated(engines)
    assert {name for name in engines if after[name] > before[name]} == set(endpoints) == {endpoints[0]}


async def test_new_sessions_reach_both_servers_and_each_keeps_its_own(gateway, engines):
    homes = {}
    for number in range(30):
        # Unlike prompts, or the prefix cache alone would explain where they go.
        home = await gateway.served_by(f"{number}", model=MODEL, max_tokens=1, session=f"user-{number}")
        homes[home] = f"user-{number}"
        if len(homes) == 2:
            break

    assert homes.keys() == engines.keys()
    for home, session in [*homes.items()] * 3:
        assert await gateway.served_by("Hi", model=MODEL, max_tokens=1, session=session) == home


async def test_a_streamed_anthropic_conversation_stays_on_one_server(gateway):
    messages, endpoints, session = [], set(), {"Session-ID": "messages"}
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="x", default_headers=session) as client:
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            async with client.messages.stream(
                model=MODEL, messages=messages, max_tokens=10, extra_body={"temperature": 0}
            ) as stream:
                messages.append({"role": "assistant", "content": await stream.get_final_text()})
                endpoints.add(stream.response.headers["X-LLMProxy-Endpoint"])

    assert "Paris" in messages[1]["content"]
    assert len(endpoints) == 1


async def test_a_streamed_responses_conversation_stays_on_one_server(gateway):
    turns, endpoints, session = [], set(), {"Session-ID": "responses"}
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="x") as client:
        for question in QUESTIONS:
            turns.append({"type": "message", "role": "user", "content": question})
            stream = await client.responses.create(
                model=MODEL,
                input=turns,
                stream=True,
                max_output_tokens=10,
                temperature=0,
                extra_headers=session,
            )
            events = [event async for event in stream]
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert events[-1].response.output_text == text
            turns.append({"type": "message", "role": "assistant", "content": text})
            endpoints.add(stream.response.headers["X-LLMProxy-Endpoint"])

    assert "Paris" in turns[1]["content"]
    assert len(endpoints) == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/messages"])
async def test_a_cut_stream_goes_on_by_its_text(gateway, engines, backend, proxy, path):
    """`gateway` is only there to wait for the engines."""
    first, second = (f"http://{name}" for name in engines)
    prompt = "The months of the year are January, February,"
    asked = (
        {"messages": [{"role": "user", "content": QUESTIONS[0]}]}
        if path != "/v1/completions"
        else {"prompt": prompt}
    )
    body = {"model": MODEL, "stream": True, "max_tokens": 6, "temperature": 0, **asked}
    async with aiohttp.ClientSession() as http:
        uncut = await (await http.post(first + path, json=body)).read()

    async def die_after_four_events(received):
        await received.start_stream()
        await received.send(*split_events(uncut)[:4])
        received.close()

    dying = await backend(script=die_after_four_events, models=[MODEL])
    pool = pool_of(dying, scheduler=IN_ORDER)
    pool["discovery"][0]["endpoints"].append({"url": second, "name": "second"})
    running = await proxy(pools={"default": pool})
    await running.until_metric("llmproxy_ready_endpoints", 2)

    resumed = await (await running.http.post(path, json=body)).read()
    assert what_a_client_sees(resumed) == what_a_client_sees(uncut)
    await running.until_metric("llmproxy_resumes_total", 1, result="resumed")


def what_a_client_sees(stream):
    if stream.startswith(b"event:"):
        events = [json.loads(event.partition(b"data: ")[2]) for event in split_events(stream)]
        deltas = [event.get("delta", {}) for event in events]
        text = "".join(delta.get("text", "") for delta in deltas)
        return (
            text,
            [event["type"] for event in events[-3:]],
            deltas[-2],
            events[-2]["usage"]["output_tokens"],
        )
    *events, done = split_events(stream)
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    text = "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
    finishes = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    return text, finishes, {chunk["id"] for chunk in chunks}, done
