"""Each API through the gateway, as the makers' SDKs see it. The same call to the server is the standard."""

import json
from typing import NamedTuple

import anthropic
import openai
import pytest

# The SDK calls text completions deprecated, and vLLM's users still rely on them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = [("weather", '{"city": "Paris"}')]
KINDS = ("prompt", "cached", "output")


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list
    ending: str
    usage: tuple  # The tokens of the prompt and of the output.


def openai_client(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


async def chat(url, prompt, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    request = {"model": "m", "messages": [{"role": "user", "content": prompt}], "tools": tools}
    async with openai_client(url) as client:
        if stream:
            options = {"include_usage": True}
            async with client.chat.completions.stream(**request, stream_options=options) as events:
                reply = await events.get_final_completion()
        else:
            reply = await client.chat.completions.create(**request)
    [choice] = reply.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
    reasoning = getattr(choice.message, "reasoning", None) or ""
    return Said(reasoning, choice.message.content, calls, choice.finish_reason, usage)


async def responses(url, prompt, stream):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    request = {"model": "m", "input": prompt, "tools": tools}
    async with openai_client(url) as client:
        if stream:
            async with client.responses.stream(**request) as events:
                reply = await events.get_final_response()
        else:
            reply = await client.responses.create(**request)
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    calls = [(item.name, item.arguments) for item in reply.output if item.type == "function_call"]
    usage = reply.usage.input_tokens, reply.usage.output_tokens
    return Said(reasoning, reply.output_text, calls, reply.status, usage)


async def messages(url, prompt, stream):
    request = {
        "model": "m",
        "max_tokens": 1000,
        "messages": [{"role": "user", "content": prompt}],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
    }
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        if stream:
            async with client.messages.stream(**request) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(**request)
    reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(block.name, json.dumps(block.input)) for block in reply.content if block.type == "tool_use"]
    usage = reply.usage
    prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    prompt_tokens += usage.cache_creation_input_tokens or 0
    return Said(reasoning, text, calls, reply.stop_reason, (prompt_tokens, usage.output_tokens))


async def completions(url, prompt, stream):
    request = {"model": "m", "prompt": prompt, "max_tokens": 1000}
    async with openai_client(url) as client:
        if stream:
            events = await client.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            )
            chunks = [chunk async for chunk in events]
        else:
            chunks = [await client.completions.create(**request)]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    usage = chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens
    return Said("", "".join(choice.text for choice in choices), [], choices[-1].finish_reason, usage)


streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_or_not
@pytest.mark.parametrize("api", [chat, responses, messages, completions])
async def test_text_arrives_as_the_server_said_it(vllm, proxy, api, stream):
    prompt = "[[think]] [[n=2]] [[say:Grüße aus 東京 🙂]]"
    said = await api((await proxy(vllm)).url, prompt, stream)
    assert said == await api(vllm.url, prompt, stream)
    assert said.text.endswith("Grüße aus 東京 🙂")


@streamed_or_not
@pytest.mark.parametrize("api", [chat, responses, messages])
async def test_reasoning_and_a_tool_call_arrive_as_the_server_said_them(vllm, proxy, api, stream):
    prompt = "[[think]] [[tool]] [[n=8]]"
    said = await api((await proxy(vllm)).url, prompt, stream)
    assert said == await api(vllm.url, prompt, stream)
    assert (len(said.reasoning.split()), len(said.text.split()), said.calls) == (8, 8, CALL)


async def test_tokens_are_counted_as_the_server_counts_them(vllm, proxy):
    request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    async with anthropic.AsyncAnthropic(base_url=(await proxy(vllm)).url, api_key="none") as client:
        counted = await client.messages.count_tokens(**request)
        reply = await client.messages.create(**request, max_tokens=1)
    assert (counted.input_tokens, reply.stop_reason) == (reply.usage.input_tokens, "max_tokens")


async def test_embeddings_arrive_in_order(vllm_embedder, proxy):
    async with openai_client((await proxy(vllm_embedder)).url) as client:
        reply = await client.embeddings.create(model="m", input=["one", "two", "one"])
    first, second, third = (each.embedding for each in reply.data)
    assert first == third != second


@streamed_or_not
@pytest.mark.parametrize("api", [chat, responses, messages, completions])
async def test_a_prompt_that_is_too_long_raises_and_is_not_retried(vllm_pair, proxy, api, stream):
    gateway = await proxy(*vllm_pair)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="131072"):
        await api(gateway.url, "1" * 140_000, stream)
    assert await gateway.metric("llmproxy_requests_total") == 1
    assert await gateway.metric("llmproxy_retries_total") == 0


async def test_usage_is_metered_as_the_engine_counts_it(vllm, proxy):
    async def engine_counts():
        names = ("prompt_tokens", "prefix_cache_hits", "generation_tokens")
        return [await vllm.metric(f"vllm:{name}_total") for name in names]

    gateway = await proxy(vllm)
    before = await engine_counts()
    for api in (chat, responses, messages, completions):
        for stream in (False, True):
            await api(gateway.url, f"{'Count these. ' * 100}[[think]] [[tool]] [[n=8]]", stream)
    counted = [after - earlier for after, earlier in zip(await engine_counts(), before, strict=True)]
    metered = [await gateway.metric(f"llmproxy_{kind}_tokens_total") for kind in KINDS]
    assert metered == counted
    assert all(counted)
