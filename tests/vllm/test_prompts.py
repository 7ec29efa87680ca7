"""What we take two prompts to share, against the cached tokens that vLLM reports for the second."""

import json
from itertools import count

import pytest

from llmproxy.protocol.prompt import BLOCK_END, read_prompt
from llmproxy.protocol.routes import find_route

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
QUESTION = {"role": "user", "content": "Tell me about the river by the old stone garden. " * 150}
ANSWER = {"role": "assistant", "content": "It is long."}
FOLLOW_UP = {"role": "user", "content": "How long?"}
SYSTEM = {"role": "system", "content": "Be brief."}
DEVELOPER = {"role": "developer", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}}
REORDERED = {"properties": SCHEMA["properties"], "type": "object"}
MORE_TOOLS = {
    "type": "additional_tools",
    "role": "developer",
    "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
}
_salts = count()


@pytest.fixture(scope="module")
def strict(installation):
    """Its template wants the system message first, and writes the reasoning effort before that."""
    server = installation.launch("strict", template="qwen3_8").wait()
    yield server
    server.kill()


def body_for(path, turns, **members):
    if path == RESPONSES:
        return {"model": "m", "input": turns, "max_output_tokens": 1, **members}
    return {"model": "m", "messages": turns, "max_tokens": 1, **members}


def cached_share(usage):
    if "prompt_tokens" in usage:
        return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    if "input_tokens_details" in usage:
        return usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]
    cached = usage["cache_read_input_tokens"]
    return cached / (cached + usage["input_tokens"] + usage.get("cache_creation_input_tokens", 0))


async def verdicts(server, path, first, second):
    """Gives what we expect of the second prompt after the first, and what vLLM finds."""
    salt = {"cache_salt": f"prompts-{next(_salts)}"}
    prompts = []
    for body in (salt | first, salt | second):
        reply = await server.post(path, body)
        assert reply.status == 200, await reply.text()
        prompts.append(read_prompt(body, find_route(path).api, len(json.dumps(body))))
    common = set(prompts[0].blocks) & set(prompts[1].blocks)
    expected = max((block & BLOCK_END for block in common), default=0) / prompts[1].size
    found = cached_share((await reply.json())["usage"])
    return tuple("warm" if share > 0.8 else "cold" if share < 0.2 else share for share in (expected, found))


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_later_turn_is_warm_unless_it_has_another_salt(strict, path):
    first, later = body_for(path, [QUESTION]), body_for(path, [QUESTION, ANSWER, FOLLOW_UP])
    assert await verdicts(strict, path, first, later) == ("warm", "warm")
    assert await verdicts(strict, path, first, later | {"cache_salt": f"other-{next(_salts)}"}) == (
        "cold",
        "cold",
    )


@pytest.mark.parametrize(
    ("path", "inserted"),
    [(MESSAGES, SYSTEM), (CHAT, DEVELOPER), (RESPONSES, DEVELOPER)],
    ids=["system", "developer", "developer item"],
)
async def test_a_message_that_is_moved_to_the_front_makes_its_turn_cold(strict, path, inserted):
    turns = [QUESTION, ANSWER, inserted, FOLLOW_UP]
    first, second = body_for(path, [QUESTION]), body_for(path, turns)
    assert await verdicts(strict, path, first, second) == ("cold", "cold")
    third = body_for(path, [*turns, ANSWER, FOLLOW_UP])
    assert await verdicts(strict, path, second, third) == ("warm", "warm")


@pytest.mark.parametrize(("path", "expected"), [(CHAT, "warm"), (MESSAGES, "cold")])
async def test_a_template_that_leaves_system_messages_in_place_costs_at_most_a_miss(vllm, path, expected):
    first, second = body_for(path, [QUESTION]), body_for(path, [QUESTION, ANSWER, SYSTEM, FOLLOW_UP])
    assert await verdicts(vllm, path, first, second) == (expected, "warm")


@pytest.mark.parametrize(
    ("path", "members", "verdict"),
    [
        (CHAT, {"reasoning_effort": "low"}, "cold"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "cold"),
        (CHAT, {"temperature": 0.3, "user": "ann", "response_format": {"type": "text"}}, "warm"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "cold"),
        (RESPONSES, {"prompt_cache_key": "a"}, "warm"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "cold"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "warm"),
    ],
)
async def test_a_member_changes_the_prompt_where_we_take_it_to(strict, path, members, verdict):
    first = body_for(path, [QUESTION])
    assert await verdicts(strict, path, first, first | members) == (verdict, verdict)


async def test_thinking_between_tools_changes_the_prompt(strict, vllm_version):
    first = body_for(MESSAGES, [QUESTION])
    second = first | {"thinking": {"type": "between_tools"}}
    if vllm_version < (0, 33):
        assert (await strict.post(MESSAGES, second)).status == 400
    else:
        assert await verdicts(strict, MESSAGES, first, second) == ("cold", "cold")


async def test_additional_tools_go_to_the_front(strict, vllm_version):
    """vLLM 0.32 leaves them out, which makes ours a false miss."""
    first, second = body_for(RESPONSES, [QUESTION]), body_for(RESPONSES, [QUESTION, MORE_TOOLS])
    found = "warm" if vllm_version < (0, 33) else "cold"
    assert await verdicts(strict, RESPONSES, first, second) == ("cold", found)


async def test_the_order_of_a_schemas_keys_changes_the_prompt(strict):
    first, second = (
        body_for(
            CHAT, [QUESTION], tools=[{"type": "function", "function": {"name": "f", "parameters": each}}]
        )
        for each in (SCHEMA, REORDERED)
    )
    assert await verdicts(strict, CHAT, first, second) == ("cold", "cold")
