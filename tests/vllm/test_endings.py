"""vLLM calls an aborted response completed. No client may be told so, and no whole one may fail."""

import asyncio
import json
from itertools import cycle, islice, product

import anthropic
import openai
import pytest

from tests.gateway.wire import IN_ORDER
from tests.support.proxy import chat_body
from tests.support.waiting import eventually

TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CALL = json.dumps({"name": "weather", "arguments": {"city": "Paris and " * 1000}})
LONG = [
    {"input": "[[n=2000]]", **NO_THINKING},
    {"input": "[[think]] [[n=2000]]"},
    {"input": f"[[say:<tool_call>\n{CALL}\n</tool_call>]]", "tools": TOOLS, **NO_THINKING},
    {"input": f"[[say:{'🦙語𝄞' * 250}]]", **NO_THINKING},
    {"input": f"[[say:{' a' * 2000}]]", "stop": ["never", " b"], **NO_THINKING},
]
BRIEF = {"input": "[[n=400]]", **NO_THINKING}
SAY = {"input": "[[say:one two three. 🦙語 three four]]", **NO_THINKING}
WHOLE = [
    {"input": "[[n=5]]", **NO_THINKING},
    {"input": "[[think]] [[n=4]]"},
    {"input": "[[think]] [[n=4]]", "include_reasoning": False},
    {"input": "[[think]] [[tool]] [[n=2]]", "tools": TOOLS},
    {"input": "[[tool]] [[n=2]]", "tools": TOOLS, "include_stop_str_in_output": True, **NO_THINKING},
    {"input": "[[say:]]", **NO_THINKING},
    {"input": "[[say:🦙語𝄞]]", **NO_THINKING},
    {"input": "[[say:A space ]]", **NO_THINKING},
    {"input": "[[say:one. one..]]", "stop": ".", "min_tokens": 3, **NO_THINKING},
    {"input": "[[say:x a a a b]]", "stop": " a a", **NO_THINKING},
    {**SAY, "max_output_tokens": 3},
    {**SAY, "skip_special_tokens": False},
    {**SAY, "skip_special_tokens": False, "include_stop_str_in_output": True},
    {**SAY, "stop": "never"},
    {**SAY, "stop": "one"},
    {**SAY, "stop": ["o thr"]},
    {**SAY, "stop": ["語"]},
    {**SAY, "stop": [" three f"]},
    {**SAY, "stop": ["thr"], "include_stop_str_in_output": True},
    {**SAY, "stop_token_ids": [30], "include_stop_str_in_output": True},  # This is the full stop.
]


@pytest.fixture(scope="module")
def storing(installation):
    """It stores responses, and merges several tokens into each event as a busy server does."""
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    server = installation.launch("storing", "--stream-interval", "4", env=env).wait()
    yield server
    server.kill()


def sdk(server, key="none"):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


async def respond(client, fields, stream, events=None):
    """Gives the response as the last event or the body has it."""
    if not stream:
        return await client.responses.create(model="m", extra_body=fields)
    events = [] if events is None else events
    async for event in await client.responses.create(model="m", stream=True, extra_body=fields):
        events.append(event)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events[-1].response


def said(response):
    return response.status, [
        item.arguments if item.type == "function_call" else "".join(part.text for part in item.content)
        for item in response.output
    ]


async def abort_midway(server, requests, path="/abort_requests"):
    """Starts the requests, and aborts them when each has some tokens. Gives their results or errors."""
    name = "vllm:time_to_first_token_seconds_count"
    expected = await server.metric(name) + len(requests)
    results = asyncio.gather(*requests, return_exceptions=True)

    async def all_have_begun():
        return await server.metric(name) >= expected

    await eventually(all_have_begun, timeout=30)
    try:
        assert (await server.post(path, {})).status == 200
    finally:
        await server.post("/resume")
    return await results


@pytest.mark.parametrize("path", ["/abort_requests", "/pause?mode=abort"])
@pytest.mark.parametrize("merges", [False, True])
async def test_no_abort_is_completed(vllm, storing, proxy, path, merges):
    server = storing if merges else vllm
    gateway, cases = await proxy(server, retries={"attempts": 1}), list(product(LONG, (False, True)))
    streams = [[] for _ in cases]
    async with sdk(gateway) as client:
        requests = [respond(client, *case, events) for case, events in zip(cases, streams, strict=True)]
        results = await abort_midway(server, requests, path)
    for result, events in zip(results, streams, strict=True):
        assert isinstance(result, openai.APIError)
        assert "aborted" in str(result)
        assert not any(event.type.endswith(".done") for event in events)


async def test_no_whole_reply_is_an_error(vllm, storing, proxy):
    cases = list(product(WHOLE, (False, True)))
    for server in (vllm, storing):
        gateway = await proxy(server)
        async with sdk(server) as direct, sdk(gateway) as client:
            whole = await asyncio.gather(*(respond(direct, *case) for case in cases))
            replies = await asyncio.gather(*(respond(client, *case) for case in islice(cycle(cases), 200)))
        assert list(map(said, replies)) == list(map(said, whole)) * 5
        assert {(reply.input_messages, reply.output_messages) for reply in replies} == {(None, None)}
        assert {len(record.attempts) for record in gateway.proxy.recorder.recent.newest_first()} == {1}


@pytest.mark.parametrize("stream", [False, True])
async def test_an_aborted_response_is_finished_elsewhere(vllm_pair, proxy, stream):
    gateway, events = await proxy(*vllm_pair, pool={"scheduler": IN_ORDER}), []
    async with sdk(vllm_pair[0]) as direct, sdk(gateway) as client:
        [result] = await abort_midway(vllm_pair[0], [respond(client, BRIEF, stream, events)])
        whole = await respond(direct, BRIEF, False)
    assert said(result) == said(whole)
    assert result.output_messages is None
    if stream:
        assert "".join(each.delta for each in events if each.type.endswith(".delta")) == whole.output_text
    record = next(gateway.proxy.recorder.recent.newest_first())
    assert [attempt.failure for attempt in record.attempts] == ["aborted", ""]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_sees_the_tokens_only_if_it_asked(storing, proxy, stream):
    long = {"input": "word " * 100_000 + "[[n=3]]", **NO_THINKING}
    async with sdk(await proxy(storing)) as client:
        made = await respond(client, long, stream)
        retrieved = await client.responses.retrieve(made.id)
        asked = await respond(client, {**SAY, "enable_response_messages": True}, stream)
    assert made.usage.input_tokens > 100_000
    assert said(made) == said(retrieved)
    assert made.input_messages is made.output_messages is retrieved.input_messages is None
    assert asked.output_messages[0]["message"] == asked.output_text


async def test_no_aborted_response_is_retrieved_as_completed(storing, proxy):
    async with sdk(await proxy(storing)) as client:

        async def in_background(fields):
            response = await respond(client, {**fields, "background": True}, False)
            while response.status in ("queued", "in_progress"):
                await asyncio.sleep(0.05)
                response = await client.responses.retrieve(response.id)
            return response

        assert (await in_background(SAY)).status == "completed"
        events = []
        polled, *streamed = await abort_midway(
            storing,
            [
                in_background(LONG[0]),
                respond(client, LONG[0], True, events),
                respond(client, {**LONG[0], "background": True}, True),
            ],
        )
        assert polled.status == "failed"
        assert "aborted" in polled.error.message
        assert all(isinstance(each, openai.APIError) for each in streamed)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(events[0].response.id)


async def test_the_rust_front_end_is_not_asked_for_tokens_and_its_aborts_show(
    start_vllm, vllm_version, proxy
):
    server = await start_vllm("rust", env={"VLLM_USE_RUST_FRONTEND": "1"})
    async with sdk(await proxy(server, retries={"attempts": 1})) as client:
        if vllm_version < (0, 33):  # It does not have the API.
            with pytest.raises(openai.NotFoundError):
                await respond(client, SAY, False)
            return
        assert (await respond(client, SAY, False)).status == "completed"
        requests = [respond(client, LONG[0], stream) for stream in (False, True)]
        for result in await abort_midway(server, requests, "/pause?mode=abort"):
            assert isinstance(result, openai.APIError)
            assert "aborted" in str(result)


async def test_an_abort_that_cannot_be_mended_is_an_error_on_every_api(vllm, proxy):
    gateway = await proxy(vllm, retries={"attempts": 1})
    chat = chat_body("[[n=2000]]", max_tokens=5000)

    async def ask(create, body, stream):
        reply = await create(**body, stream=stream)
        return [each async for each in reply] if stream else reply

    messages = anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none", max_retries=0)
    async with sdk(gateway) as client, messages:
        apis = [
            (client.chat.completions.create, chat),
            (client.completions.create, {"model": "m", "prompt": "[[n=2000]]", "max_tokens": 5000}),
            (client.responses.create, {"model": "m", "input": "[[n=2000]]"}),
            (messages.messages.create, chat),
        ]
        results = await abort_midway(vllm, [ask(*api, stream) for api in apis for stream in (False, True)])
    for result in results:
        assert isinstance(result, openai.APIError | anthropic.APIError)
        assert "aborted" in str(result)


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "messages"])
async def test_cached_tokens_confirm_no_guess_at_another_keys_prompt(vllm, proxy, path):
    keys = [{"name": name, "key": name, "cache_group": "ac" if name in "ac" else None} for name in "abcd"]
    gateway = await proxy(vllm, auth={"keys": keys})

    async def cached(key, salary):
        text = f"{path} {'the ' * 70}salary is {salary} {'and ' * 140}"
        body = {"model": "m", "max_tokens": 1, "max_output_tokens": 1}
        body |= {"completions": {"prompt": text}, "responses": {"input": text}}.get(path) or chat_body(text)
        reply = await gateway.http.post(f"/v1/{path}", json=body, headers={"x-api-key": key})
        usage = (await reply.json())["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0

    await cached("a", 91)
    assert await cached("b", 17) == await cached("d", 91) == 0
    wrong, right = await cached("b", 42), await cached("b", 91)
    assert wrong == right < await cached("c", 91)


async def test_keys_that_choose_one_id_each_read_their_own(storing, proxy):
    gateway = await proxy(storing, auth={"keys": [{"name": name, "key": name} for name in "ab"]})
    async with sdk(gateway, "a") as a, sdk(gateway, "b") as b:
        made = await asyncio.gather(
            *(
                respond(client, {"input": f"[[n={count}]]", "request_id": "same", **NO_THINKING}, False)
                for client, count in ((a, 20), (b, 40))
            )
        )
        for client, response in zip((a, b), made, strict=True):
            assert said(await client.responses.retrieve(response.id)) == said(response)
