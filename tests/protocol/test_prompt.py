import json

import pytest

from llmproxy.protocol.body import read_body
from llmproxy.protocol.prompt import BLOCK_END, MEDIA_SIZE, blocks_for_model
from llmproxy.protocol.routes import find_route

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
TEXT, OTHER = "Voilà un mot 😀 " * 60, "Something else. " * 60
TOOL = {
    "type": "function",
    "function": {"name": "look", "description": OTHER, "parameters": {"a": 1, "b": 2}},
}


def prompt(path=CHAT, spelling=None, **body):
    return read_body(
        json.dumps(body, **(spelling or {})).encode(), "application/json", find_route(path)
    ).prompt


def user(content):
    return {"role": "user", "content": content}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def shared(one, other):
    """The bytes that two prompts have in common."""
    return max((block & BLOCK_END for block in set(one.blocks) & set(other.blocks)), default=0)


SHAPES = {
    "chat": (CHAT, lambda text: {"messages": [user(text)]}),
    "chat parts": (CHAT, lambda text: {"messages": [user([{"type": "text", "text": text}])]}),
    "chat tools": (CHAT, lambda text: {"messages": [], "tools": [{"function": {"description": text}}]}),
    "chat tool call": (
        CHAT,
        lambda text: {"messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": text}}]}]},
    ),
    "completion": (COMPLETIONS, lambda text: {"prompt": text}),
    "completion batch": (COMPLETIONS, lambda text: {"prompt": [text]}),
    "token ids": (COMPLETIONS, lambda text: {"prompt": list(map(ord, text))}),
    "token id batch": (COMPLETIONS, lambda text: {"prompt": [list(map(ord, text))]}),
    "responses": (RESPONSES, lambda text: {"input": text}),
    "responses parts": (RESPONSES, lambda text: {"input": [user([{"type": "input_text", "text": text}])]}),
    "responses instructions": (RESPONSES, lambda text: {"instructions": text, "input": []}),
    "responses call": (RESPONSES, lambda text: {"input": [{"type": "function_call", "arguments": text}]}),
    "responses output": (
        RESPONSES,
        lambda text: {"input": [{"type": "function_call_output", "output": text}]},
    ),
    "anthropic system": (MESSAGES, lambda text: {"system": [{"type": "text", "text": text}], "messages": []}),
    "anthropic tool use": (
        MESSAGES,
        lambda text: {"messages": [user([{"type": "tool_use", "input": text}])]},
    ),
    "anthropic tool result": (
        MESSAGES,
        lambda text: {"messages": [user([{"type": "tool_result", "content": text}])]},
    ),
}


@pytest.mark.parametrize(("path", "body"), SHAPES.values(), ids=SHAPES)
def test_a_longer_text_shares_its_start_and_another_start_shares_nothing(path, body):
    first = prompt(path, **body(TEXT))
    assert shared(first, prompt(path, **body(TEXT + OTHER))) > 750
    assert shared(first, prompt(path, **body("!" + TEXT[1:]))) == 0


def test_a_later_turn_holds_all_of_the_earlier_one():
    first = prompt(messages=[user(TEXT)])
    later = prompt(messages=[user(TEXT), {"role": "assistant", "content": OTHER}, user("And?")])
    assert first.blocks and later.blocks[: len(first.blocks)] == first.blocks and later.plain


def test_tools_come_before_the_system_prompt_and_that_before_the_messages():
    one = prompt(MESSAGES, messages=[user("a")], system=TEXT, tools=[TOOL])
    assert shared(one, prompt(MESSAGES, messages=[user("b")], system=TEXT, tools=[TOOL])) > 2000
    assert 900 < shared(one, prompt(MESSAGES, messages=[user("a")], system=OTHER, tools=[TOOL])) < 1200
    assert shared(one, prompt(MESSAGES, messages=[user("a")], system=TEXT)) == 0


def test_the_role_is_content():
    assert shared(prompt(messages=[user(TEXT)]), prompt(messages=[{"role": "system", "content": TEXT}])) == 0


@pytest.mark.parametrize(
    "spelling", [{"indent": "\t"}, {"ensure_ascii": False}, {"sort_keys": True}, {"separators": (",", ":")}]
)
def test_json_spelling_does_not_matter(spelling):
    body = {"tools": [TOOL], "messages": [user([{"type": "text", "text": TEXT}, image("AAAA")])]}
    assert prompt(spelling=spelling, **body) == prompt(**body)


def test_sampling_settings_and_client_bookkeeping_do_not_matter():
    plain = prompt(messages=[user(TEXT), user(OTHER)])
    assert prompt(messages=[user(TEXT), user(OTHER)], temperature=float("nan"), seed=7, stream=True) == plain
    marked = user([{"type": "text", "text": TEXT, "cache_control": {"type": "ephemeral"}}])
    assert prompt(messages=[{**marked, "tool_calls": [], "refusal": None}, user(OTHER)]) == plain


def test_cache_salts_and_models_are_kept_apart():
    none, a, a_again, b = (prompt(messages=[user(TEXT)], cache_salt=salt) for salt in (None, "a", "a", "b"))
    assert a == a_again and a.blocks and shared(a, b) == shared(a, none) == 0
    assert set(blocks_for_model(a, "base")).isdisjoint(blocks_for_model(a, "adapter"))


def test_an_image_counts_by_its_identity_and_not_its_length():
    small, large, again = (
        prompt(messages=[user([{"type": "text", "text": TEXT}, image(data)])])
        for data in ("AAAA", "B" * 500_000, "B" * 500_000)
    )
    assert large == again and not large.plain
    assert small.size == large.size == prompt(messages=[user(TEXT)]).size + MEDIA_SIZE
    assert 800 < shared(small, large) < 1200


def test_countless_tiny_parts_do_not_swell_without_bound():
    assert prompt(messages=[user([{}] * 5000)]).size == prompt(messages=[user([{}] * 20_000)]).size


def test_only_text_that_we_saw_whole_teaches_the_token_length():
    assert prompt(RESPONSES, input=TEXT).plain
    assert not prompt(RESPONSES, input=TEXT, previous_response_id="resp_1").plain
    assert not prompt(COMPLETIONS, prompt=[1, 2, 3]).plain


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((CHAT, {"messages": shape}) for shape in (None, TEXT, [TEXT], [user(7)], [user([{"type": []}])])),
        (CHAT, {"messages": [user([{"type": "text", "text": None}])]}),
        (CHAT, {"messages": [user(TEXT)], "cache_salt": 5}),
        *((COMPLETIONS, {"prompt": shape}) for shape in ([], [-1], [2**40], [1, "a"], {"a": 1})),
        (COMPLETIONS, {"prompt_embeds": TEXT}),
        (RESPONSES, {"input": [5]}),
        ("/v1/embeddings", {"input": TEXT}),
    ],
)
def test_a_shape_that_cannot_be_read_has_a_size_but_no_blocks(path, body):
    found = prompt(path, **body)
    assert found.size and not found.blocks and not found.plain
