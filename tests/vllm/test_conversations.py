"""Conversations that the gateway keeps, in front of servers that store nothing."""

import openai
import pytest

from tests.gateway.wire import IN_ORDER
from tests.support.proxy import pool_of, write_config

TOOLS = [{"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}]
QUESTION = {"role": "user", "content": "Is it warm? [[think]] [[tool]] [[n=20]]"}


def client_of(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


async def streamed(url, **request):
    async with client_of(url) as client, client.responses.stream(model="m", tools=TOOLS, **request) as events:
        return await events.get_final_response()


def said(response):
    """The model's words depend on every character of its prompt."""
    return [item.content[0].text for item in response.output if item.type != "function_call"]


async def test_tool_calls_go_on_after_the_server_is_lost_and_then_the_proxy(
    vllm_pair, relay, serve, tmp_path
):
    lost, other = await relay(vllm_pair[0]), await relay(vllm_pair[1])
    pools = {"default": pool_of(lost, other, scheduler=IN_ORDER)}
    path = write_config(
        tmp_path / "c.yaml", pools=pools, responses={"store": True}, data_dir=str(tmp_path / "d")
    )
    gateway = await serve("--config", path)
    first = await streamed(gateway.url, input=[QUESTION], instructions="Be brief.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]

    await lost.close()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "warm"}
    second = await streamed(gateway.url, input=[result], previous_response_id=first.id)

    gateway.process.kill()
    gateway = await serve("--config", path)
    thanks = {"role": "user", "content": "Thanks. [[think]] [[n=20]]"}
    async with client_of(gateway.url) as client:
        third = await client.responses.create(
            model="m", tools=TOOLS, input=[thanks], previous_response_id=second.id
        )
        listed = [item async for item in client.responses.input_items.list(third.id, limit=2, order="asc")]
        assert said(await client.responses.retrieve(second.id)) == said(second)

    outputs = [[item.to_dict() for item in each.output] for each in (first, second)]
    history = [QUESTION, *outputs[0], result, *outputs[1], thanks]
    assert said(third) == said(await streamed(vllm_pair[1].url, input=history))
    assert [item.type for item in listed] == [item.get("type", "message") for item in history]


async def test_a_follow_up_that_was_resumed_is_stored_whole(vllm_pair, relay, proxy):
    cutting = await relay(vllm_pair[0])
    gateway = await proxy(cutting, vllm_pair[1], pool={"scheduler": IN_ORDER}, responses={"store": True})
    first = await streamed(gateway.url, input="Hello. [[think]] [[n=5]]")
    request = {"input": "Go on. [[think]] [[n=20]]", "previous_response_id": first.id}
    uncut = await streamed(gateway.url, **request)
    cutting.cut_after(45)
    resumed = await streamed(gateway.url, **request)

    async with client_of(gateway.url) as client:
        assert (cutting.cuts, said(await client.responses.retrieve(resumed.id))) == (1, said(uncut))
    after = [
        await streamed(gateway.url, input="And? [[think]] [[n=5]]", previous_response_id=each.id)
        for each in (uncut, resumed)
    ]
    assert said(after[0]) == said(after[1])


async def test_while_it_is_off_the_404_names_the_setting(vllm, proxy):
    gateway = await proxy(vllm)
    first = await streamed(gateway.url, input="Hello. [[n=2]]")
    with pytest.raises(openai.NotFoundError, match=r"responses\.store"):
        await streamed(gateway.url, input="Go on.", previous_response_id=first.id)
