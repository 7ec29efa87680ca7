"""A cut stream goes on as if it had never been cut, on servers with and without token ids."""

import asyncio
import json
import sys

import anthropic
import openai
import pytest

from llmproxy.fleet.problems import problems_of
from llmproxy.protocol.routes import Api
from tests.resume.conftest import FORGIVING
from tests.resume.streams import split_events
from tests.support.recordings import PATHS
from tests.vllm.cuts import TOOLS, Cutting, request_for

CONVERSATIONS = (Api.CHAT, Api.MESSAGES, Api.RESPONSES)
FLAG = "--enable-prompt-token-ids"
PROSE = "[[say:Héllo 🙂 wörld.\n\n- one  two\nEnd.]]"
AGENT = "[[think]] [[tool]] [[n=6]]"


@pytest.fixture
def cutting(backend, proxy):
    return lambda server, **config: Cutting().start(backend, proxy, server, **config)


@pytest.fixture(scope="module")
def trimming(installation):
    """Its template trims messages and opens the reasoning. Its generation config has a penalty."""
    penalty = ("--override-generation-config", '{"presence_penalty": 1.5}')
    server = installation.launch("trimming", *penalty, template="qwen3_6").wait()
    yield server
    server.kill()


def outcomes(results, part):
    return {outcome for each, outcome in results if each == part}


@pytest.mark.parametrize("api", PATHS)
async def test_text_goes_on_from_every_cut(cutting, vllm, api):
    assert set(await (await cutting(vllm)).sweep(api, request_for(api, PROSE))) == {("text", "same")}


@pytest.mark.parametrize("api", CONVERSATIONS)
async def test_the_text_after_reasoning_goes_on_to_its_tool_call(cutting, vllm, api):
    results = await (await cutting(vllm)).sweep(api, request_for(api, AGENT))
    assert outcomes(results, "text") == {"same"}
    assert "error" in outcomes(results, "call")


@pytest.mark.parametrize("api", CONVERSATIONS)
async def test_reasoning_goes_on_where_the_server_takes_ids(cutting, vllm_with_ids, api):
    results = await (await cutting(vllm_with_ids)).sweep(api, request_for(api, AGENT))
    assert outcomes(results, "reasoning") == outcomes(results, "text") == {"same"}


@pytest.mark.parametrize("api", CONVERSATIONS)
async def test_a_template_that_trims_loses_and_repeats_no_whitespace(cutting, trimming, api):
    cuts = await cutting(trimming, resume={"allow": ["penalties"]})
    for script in (PROSE, "[[think]] [[n=3]]"):
        assert outcomes(await cuts.sweep(api, request_for(api, script)), "text") == {"same"}


@pytest.mark.parametrize("api", PATHS)
async def test_a_stop_string_ends_the_reply_wherever_it_was_cut(cutting, vllm, api):
    stop = {"stop_sequences" if api is Api.MESSAGES else "stop": ["six seven"]}
    body = request_for(api, "[[say:One bananarama six\nfour five six seven eight]]", **stop)
    assert set(await (await cutting(vllm)).sweep(api, body)) == {("text", "same")}


async def test_reasoning_with_a_stop_string_goes_on(cutting, vllm_with_ids):
    body = request_for(Api.CHAT, "[[think]] [[n=8]]", stop=["Z"])
    results = await (await cutting(vllm_with_ids)).sweep(Api.CHAT, body)
    assert outcomes(results, "reasoning") == outcomes(results, "text") == {"same"}


@pytest.mark.parametrize("api", PATHS)
async def test_a_reply_ends_at_its_limit_as_this_version_ends_it(cutting, vllm, api):
    body = request_for(api, "[[n=30]]", limit=6, min_tokens=4)
    assert set(await (await cutting(vllm)).sweep(api, body)) == {("text", "same")}


async def test_messages_goes_on_with_a_coding_agents_request(cutting, vllm, trimming):
    """Only one of the two templates takes a system message within a conversation."""
    call = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Zürich"}}
    body = request_for(Api.MESSAGES, "[[think]] [[tool]]", thinking={"type": "disabled"})
    body["system"] = [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Hi."},
    ]
    body["messages"] = [
        {"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Rain."}]},
        {"role": "system", "content": "Remember."},
        {"role": "user", "content": "[[n=5]]"},
    ]
    for server in (vllm, trimming):
        cuts = await cutting(server, resume={"allow": ["penalties"]})
        assert set(await cuts.sweep(Api.MESSAGES, body)) == {("text", "same")}


async def test_a_message_that_the_client_began_goes_on(cutting, vllm):
    body = request_for(Api.CHAT, PROSE, continue_final_message=True, add_generation_prompt=False)
    body["messages"].append({"role": "assistant", "content": "Héllo"})
    assert set(await (await cutting(vllm)).sweep(Api.CHAT, body)) == {("text", "same")}


async def test_a_cut_that_needs_the_flag_names_it(cutting, vllm, vllm_version):
    cuts = await cutting(vllm)
    body = request_for(Api.CHAT, "[[think]] [[n=60]]")
    got = await cuts.after(Api.CHAT, body, split_events(await cuts.uncut(Api.CHAT, body))[:3])
    needs_flag = vllm_version >= (0, 36)
    assert got.is_cut == needs_flag
    await cuts.gateway.until_metric(
        "llmproxy_resumes_total", 1, result="needs_flag" if needs_flag else "resumed"
    )
    assert (FLAG in " ".join(problems_of(cuts.gateway.endpoint(vllm.name)))) == needs_flag


@pytest.mark.parametrize(("fields", "result"), [({}, "needs_opt_in"), ({"presence_penalty": 0}, "resumed")])
async def test_a_penalty_of_the_server_counts_like_the_requests(cutting, trimming, fields, result):
    cuts = await cutting(trimming)
    body = request_for(Api.CHAT, "[[n=60]]", **fields)
    await cuts.after(Api.CHAT, body, split_events(await cuts.uncut(Api.CHAT, body))[:3])
    await cuts.gateway.until_metric("llmproxy_resumes_total", 1, result=result)


async def test_the_doctor_gives_advice_and_no_warning(vllm, vllm_with_ids, trimming, vllm_version):
    arguments = ("-m", "llmproxy", "doctor", "--backend", vllm.url, vllm_with_ids.url, trimming.url)
    doctor = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=asyncio.subprocess.PIPE)
    report = (await doctor.communicate())[0].decode()
    assert ("2 of 3 vLLM servers ignore" in report and FLAG in report) == (vllm_version >= (0, 36))
    assert "1 of 3 vLLM servers have a presence or frequency penalty" in report
    assert report.endswith("0 faults, 0 warnings.\n")


async def test_the_sdks_see_whole_replies_when_their_server_is_killed(start_vllm, vllm, proxy):
    doomed = await start_vllm("0-doomed", env={"DRY_STEP_MS": "50"})
    gateway = await proxy(doomed, vllm, pool=FORGIVING)
    turn = [{"role": "user", "content": "[[tool]] [[n=150]]"}]
    plain = {"model": "m", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    all_begun = asyncio.Barrier(5)

    async def read(stream, is_cut):
        count = 0
        async for event in stream:
            if (count := count + 1) == 8 and is_cut:
                await all_begun.wait()
            yield event

    async def ask_all(url, is_cut):
        options = {"api_key": "unused", "max_retries": 0}
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as client,
            anthropic.AsyncAnthropic(base_url=url, **options) as claude,
        ):

            async def chat():
                stream = await client.chat.completions.create(
                    messages=turn, tools=TOOLS[Api.CHAT], stream=True, **plain
                )
                deltas = [chunk.choices[0].delta async for chunk in read(stream, is_cut)]
                calls = [call.function.arguments or "" for delta in deltas for call in delta.tool_calls or ()]
                return "".join(delta.content or "" for delta in deltas), json.loads("".join(calls))

            async def completion():
                stream = await client.completions.create(
                    model="m", prompt="[[n=150]]", max_tokens=500, stream=True
                )
                return "".join([chunk.choices[0].text async for chunk in read(stream, is_cut)])

            async def response():
                async with client.responses.stream(input=turn, tools=TOOLS[Api.RESPONSES], **plain) as stream:
                    whole = [event async for event in read(stream, is_cut)][-1].response
                return whole.status, whole.output_text, whole.output[1].arguments

            async def message():
                asked = {"messages": turn, "tools": TOOLS[Api.MESSAGES], "max_tokens": 500}
                async with claude.messages.stream(**asked, **plain) as stream:
                    async for _ in read(stream, is_cut):
                        pass
                    whole = await stream.get_final_message()
                return whole.stop_reason, whole.content[0].text, whole.content[1].input

            return await asyncio.gather(chat(), completion(), response(), message())

    async def kill():
        await all_begun.wait()
        doomed.kill()

    resumed, _ = await asyncio.gather(ask_all(gateway.url, is_cut=True), kill())
    assert resumed == await ask_all(vllm.url, is_cut=False)
    await gateway.until_metric("llmproxy_resumes_total", 4, result="resumed")
