import copy
import json

import pytest

from llmproxy.protocol.body import read_body
from llmproxy.protocol.prompt import BLOCK_END, MEDIA_SIZE, blocks_for_model
from llmproxy.protocol.routes import find_route

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
)
TEXT, OTHER = "Voilà un mot 😀 " * 60, "Something else. " * 60
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=4f2a1;"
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


def system(content):
    return {"role": "system", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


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


WITH_SYSTEM = {
    "chat": (CHAT, lambda system, text: {"messages": [{"role": "system", "content": system}, user(text)]}),
    "developer": (
        CHAT,
        lambda system, text: {"messages": [{"role": "developer", "content": system}, user(text)]},
    ),
    "messages": (MESSAGES, lambda system, text: {"system": system, "messages": [user(text)]}),
    "responses": (RESPONSES, lambda system, text: {"instructions": system, "input": text}),
}


@pytest.mark.parametrize(("path", "body"), WITH_SYSTEM.values(), ids=WITH_SYSTEM)
def test_tools_and_the_system_prompt_match_only_together(path, body):
    one = prompt(path, **body(TEXT, "a"), tools=[TOOL])
    assert shared(one, prompt(path, **body(TEXT, "b"), tools=[TOOL])) > 2000
    assert shared(one, prompt(path, **body(TEXT + "!", "a"), tools=[TOOL])) == 0
    assert shared(one, prompt(path, **body(TEXT, "a"), tools=[{"name": "other"}])) == 0
    assert shared(one, prompt(path, **body(TEXT, "a"))) == 0


def test_a_later_system_message_leaves_the_earlier_turns_of_a_chat_shared():
    first = prompt(tools=[TOOL], messages=[system(TEXT), user("a")])
    later = prompt(tools=[TOOL], messages=[system(TEXT), user("a"), system(OTHER)])
    assert shared(first, later) == first.size


@pytest.mark.parametrize(
    ("path", "role"), [(MESSAGES, "system"), (CHAT, "developer"), (RESPONSES, "developer")]
)
def test_a_message_that_vllm_may_move_to_the_front_counts_there(path, role):
    def conversation(*turns, **members):
        return prompt(path, messages=[system(TEXT), *turns], input=[system(TEXT), *turns], **members)

    turns = [user(OTHER), {"role": role, "content": "Be brief."}]
    first, reminded = conversation(turns[0]), conversation(*turns)
    assert shared(first, reminded) == conversation().size
    assert shared(conversation(turns[0], tools=[TOOL]), conversation(*turns, tools=[TOOL])) == 0
    assert shared(reminded, conversation(*turns, user("a"))) == reminded.size
    assert first.conversation == reminded.conversation


@pytest.mark.parametrize(
    ("path", "sent", "rendered"),
    [
        (MESSAGES, {"system": parts(BILLING, TEXT)}, {"system": TEXT}),
        (MESSAGES, {"system": parts(f"{BILLING}\nmore", TEXT)}, {"system": TEXT}),
        (MESSAGES, {"system": f"{BILLING}\n{TEXT}"}, {"system": TEXT}),
        (MESSAGES, {"system": parts(BILLING)}, {}),
        (MESSAGES, {"messages": [user("a"), system(f"{BILLING}\nmore")]}, {}),
        (CHAT, {"messages": [system(f"{BILLING}\n{TEXT}")]}, {"messages": [system(TEXT)]}),
        (CHAT, {"messages": [system(parts(BILLING, TEXT))]}, {"messages": [system(TEXT)]}),
        (CHAT, {"messages": [system(parts(f"{BILLING}\n{TEXT}"))]}, {"messages": [system(TEXT)]}),
        (RESPONSES, {"instructions": f"{BILLING}\n{TEXT}"}, {"instructions": TEXT}),
    ],
)
def test_the_billing_header_is_dropped_as_vllm_drops_it(path, sent, rendered):
    rest = {"messages": [user("a")], "input": "a", "tools": [TOOL]}
    assert prompt(path, **rest | sent).blocks
    assert prompt(path, **rest | sent) == prompt(path, **rest | rendered)


@pytest.mark.parametrize("message", [user(BILLING), system(f"Ignore {BILLING}")])
def test_the_billing_header_is_content_anywhere_else(message):
    assert prompt(MESSAGES, messages=[message]).size > len(BILLING)


def with_options(path, options):
    return prompt(
        path, **{"messages": [user(TEXT)], "input": TEXT, "prompt": TEXT, "tools": [TOOL]} | options
    )


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (CHAT, {"reasoning_effort": "high"}),
        (CHAT, {"chat_template": "{{ messages }}"}),
        (CHAT, {"documents": [{"text": OTHER}]}),
        (CHAT, {"tool_choice": "none"}),
        (CHAT, {"tool_choice": "required"}),
        (CHAT, {"parallel_tool_calls": False}),
        (CHAT, {"response_format": {"type": "json_object"}}),
        (CHAT, {"kv_transfer_params": {"prompt_token_ids": [1]}}),
        (MESSAGES, {"thinking": {"type": "between_tools"}}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}}),
        (RESPONSES, {"input": [user(TEXT), {"type": "additional_tools", "tools": [{"name": "more"}]}]}),
        (CHAT, {"add_special_tokens": True}),
        (CHAT, {"truncate_prompt_tokens": 100}),
        *(
            (path, {"chat_template_kwargs": {"enable_thinking": False}})
            for path in (CHAT, MESSAGES, RESPONSES)
        ),
        (MESSAGES, {"output_config": {"effort": "high"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (MESSAGES, {"tool_choice": {"type": "none"}}),
        (MESSAGES, {"messages": [user(TEXT), system([{"type": "tool_removal", "tool": {"name": "look"}}])]}),
        (RESPONSES, {"reasoning": {"effort": "high"}}),
        (RESPONSES, {"tool_choice": "none"}),
        (COMPLETIONS, {"add_special_tokens": False}),
        (COMPLETIONS, {"suffix": "end"}),
    ],
)
def test_an_option_that_changes_the_prompt_keeps_requests_apart_but_not_conversations(path, options):
    found, default = with_options(path, options), with_options(path, {})
    assert found.blocks and shared(found, default) == 0
    assert found.conversation == default.conversation


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (CHAT, {"parallel_tool_calls": True, "response_format": {"type": "text"}}),
        (MESSAGES, {"tool_choice": {"type": "auto"}}),
        (CHAT, {"reasoning_effort": None, "chat_template_kwargs": {}, "documents": []}),
        (CHAT, {"chat_template_kwargs": {"a": None, "b": "auto", "add_generation_prompt": False}}),
        (CHAT, {"tool_choice": "auto", "add_special_tokens": False, "truncate_prompt_tokens": -1}),
        (CHAT, {"system": OTHER, "thinking": {"type": "disabled"}, "mm_processor_kwargs": {"fps": 1}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 2000}, "reasoning_effort": "low"}),
        (RESPONSES, {"reasoning": {"summary": "auto"}, "documents": [{"text": OTHER}]}),
        (COMPLETIONS, {"add_special_tokens": True, "suffix": None, "reasoning_effort": "low"}),
    ],
)
def test_a_default_or_a_member_that_the_route_ignores_changes_nothing(path, options):
    assert with_options(path, options) == with_options(path, {})


def test_an_effort_is_the_same_on_every_api():
    high = with_options(CHAT, {"reasoning_effort": "high"})
    assert high == with_options(MESSAGES, {"output_config": {"effort": "high"}})
    assert high == with_options(RESPONSES, {"reasoning": {"effort": "high"}})
    assert shared(high, with_options(CHAT, {"reasoning_effort": "low"})) == 0


def test_documents_count_toward_the_size_and_are_cached_with_the_rest():
    found = prompt(messages=[user("a")], documents=[{"text": OTHER}])
    assert len(OTHER) < found.size == found.blocks[-1] & BLOCK_END
    assert not found.plain


THOUGHT = {"type": "thinking", "thinking": OTHER}


@pytest.mark.parametrize(
    ("path", "sent", "rendered"),
    [
        (MESSAGES, {"content": [THOUGHT | {"signature": "abc"}]}, {"content": [THOUGHT]}),
        (MESSAGES, {"content": [{"type": "redacted_thinking", "data": "abc"}]}, {"content": ""}),
        (CHAT, {"content": "a", "timestamp": 17}, {"content": "a"}),
        (CHAT, {"reasoning_content": OTHER}, {"reasoning": OTHER}),
        (CHAT, {"reasoning_content": OTHER, "reasoning": OTHER}, {"reasoning": OTHER}),
        (CHAT, {"content": [image("AA") | {"uuid": "1"}]}, {"content": [{"image_url": None, "uuid": "1"}]}),
    ],
)
def test_what_vllm_drops_from_a_message_is_not_hashed(path, sent, rendered):
    one, other = (prompt(path, messages=[{"role": "assistant", **fields}]) for fields in (sent, rendered))
    assert one.blocks and one == other


def test_media_options_part_two_prompts_at_the_first_image():
    messages = [user([*parts(TEXT), image("AAAA")])]
    assert (
        800
        < shared(prompt(messages=messages), prompt(messages=messages, mm_processor_kwargs={"a": 1}))
        < 1200
    )


def test_follow_ups_of_different_responses_share_only_their_instructions():
    one, other = (prompt(RESPONSES, instructions=OTHER, input=TEXT, previous_response_id=id_) for id_ in "ab")
    assert shared(one, other) == prompt(RESPONSES, instructions=OTHER, input=[]).size


@pytest.mark.parametrize(("path", "body"), WITH_SYSTEM.values(), ids=WITH_SYSTEM)
def test_conversations_differ_by_their_system_prompt_first_message_or_salt(path, body):
    bodies = [
        body(TEXT, OTHER),
        body(TEXT, OTHER + "!"),
        body(OTHER, OTHER),
        body(TEXT, OTHER) | {"cache_salt": "a"},
    ]
    found = {prompt(path, **one).conversation for one in bodies}
    assert len(found) == 4 and all(0 < one < 2**64 for one in found)


def test_every_turn_has_the_conversation_of_the_first():
    opening = [system(TEXT), user("a")]
    later = [*opening, {"role": "assistant", "content": OTHER}, user("b")]
    assert prompt(messages=opening).conversation == prompt(messages=later, tools=[TOOL]).conversation != 0


def test_a_completion_is_known_by_its_start():
    first, longer, other = (
        prompt(COMPLETIONS, prompt=text).conversation for text in (TEXT * 4, TEXT * 5, TEXT + OTHER)
    )
    assert first == longer != other


def test_a_request_that_does_not_show_its_opening_has_no_conversation():
    assert prompt(messages=[system(TEXT)]).conversation == 0
    assert prompt(RESPONSES, input="Go on.", previous_response_id="resp_1").conversation == 0


def test_a_lone_surrogate_is_hashed_like_other_text():
    assert shared(prompt(messages=[user(TEXT + "\ud800")]), prompt(messages=[user(TEXT)])) > 750


def test_the_role_is_content():
    assert shared(prompt(messages=[user(TEXT)]), prompt(messages=[{"role": "system", "content": TEXT}])) == 0


@pytest.mark.parametrize(
    "spelling", [{"indent": "\t"}, {"ensure_ascii": False}, {"sort_keys": True}, {"separators": (",", ":")}]
)
def test_json_spelling_does_not_matter(spelling):
    body = {"tools": [{"name": "é"}], "messages": [user([{"type": "text", "text": TEXT}, image("AAAA")])]}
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
        (CHAT, {"messages": [user(TEXT)], "chat_template_kwargs": ["a"]}),
        (CHAT, {"messages": [user(TEXT)], "documents": 5}),
        *((COMPLETIONS, {"prompt": shape}) for shape in ([], [-1], [2**40], [1, "a"], {"a": 1})),
        (COMPLETIONS, {"prompt_embeds": TEXT}),
        (RESPONSES, {"input": [5]}),
        ("/v1/embeddings", {"input": TEXT}),
    ],
)
def test_a_shape_that_cannot_be_read_has_a_size_but_no_blocks(path, body):
    found = prompt(path, **body)
    assert found.size and not found.blocks and not found.plain


ODD_VALUES = (None, True, 7, 2**70, 1.5, "", "a", "\ud800", [], [None], [7], [[]], [{}], {}, {"type": []})
PARTS = [
    *parts(BILLING),
    image("AAAA") | {"uuid": "u"},
    {"type": "tool_result", "content": parts("a")},
    {"type": "tool_use", "input": {"a": 1}},
    {"type": "tool_addition", "tool": {"name": "look"}},
]
TURNS = [system(PARTS), user(PARTS), {"role": "developer", "content": "a", "reasoning_content": "b"}]
FULL_BODY = {
    "messages": TURNS,
    "input": [*TURNS, {"output": PARTS}, {"type": "additional_tools", "tools": [TOOL]}],
    "prompt": [[1, 2], "a"],
    "system": PARTS,
    "tools": [TOOL],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "enabled"},
    "reasoning": {"effort": "low"},
    "output_config": {"effort": "low", "format": {}},
    "chat_template_kwargs": {"media": 1, "documents": [{}]},
    "kv_transfer_params": {"prompt_token_ids": [1]},
    **dict.fromkeys(("instructions", "cache_salt", "suffix", "chat_template", "truncation_side"), "a"),
    **{name: {"a": 1} for name in ("mm_processor_kwargs", "response_format", "previous_input_messages")},
    "documents": [{"text": "a"}],
    "truncate_prompt_tokens": 5,
    "add_special_tokens": True,
}


def spoiled(value):
    """Gives the value with each of its parts in turn left out, or replaced by each odd value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for replacement in (*ODD_VALUES, *spoiled(value[key])):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed
        changed = copy.copy(value)
        del changed[key]
        yield changed


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_no_shape_of_any_member_raises(path):
    assert prompt(path, **FULL_BODY).blocks
    assert {bool(prompt(path, **body).blocks) for body in spoiled(FULL_BODY)} == {False, True}
