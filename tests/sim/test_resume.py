"""The routes and fields with which a gateway continues a reply that was cut."""

import pytest

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Grüße! List three fruits."}]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
CUT = 7


@pytest.fixture
async def sim(start_sim):
    return await start_sim(enable_prompt_token_ids=True)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def output_text(response):
    return response["output"][0]["content"][0]["text"]


async def cut_chat(sim, **body):
    """Gives a whole reply, its text after the cut, and the fields that ask for that text."""
    uncut = await sim.post(CHAT, **{"messages": QUESTION, **body}, return_token_ids=True)
    delivered = await sim.post("/tokenize", prompt=content(uncut)[: 4 * CUT], add_special_tokens=False)
    assert delivered["tokens"] == uncut["choices"][0]["token_ids"][:CUT]
    ids = uncut["prompt_token_ids"] + delivered["tokens"]
    return uncut, content(uncut)[4 * CUT :], {"kv_transfer_params": {"prompt_token_ids": ids}}


@pytest.mark.parametrize(
    ("first", "second", "tokens", "finish_reason"),
    [
        ({"max_tokens": 20}, {"max_tokens": 20 - CUT}, 20, "length"),
        ({}, {}, 64, "stop"),
        ({"min_tokens": 90}, {"min_tokens": 90 - CUT}, 91, "stop"),
    ],
)
async def test_ids_continue_a_chat_on_another_server(start_sim, first, second, tokens, finish_reason):
    uncut, rest, resume = await cut_chat(await start_sim(add_bos=True), **first)
    other = await start_sim(tokens_per_event=3, enable_prompt_token_ids=True)
    role, *events = await other.events(CHAT, messages=QUESTION, return_token_ids=True, **resume, **second)
    choices = [event["choices"][0] for event in events]
    assert role["prompt_token_ids"] == resume["kv_transfer_params"]["prompt_token_ids"]
    assert "".join(choice["delta"]["content"] for choice in choices) == rest
    assert [token for each in choices for token in each["token_ids"]] == uncut["choices"][0]["token_ids"][
        CUT:
    ]
    assert choices[-1]["finish_reason"] == uncut["choices"][0]["finish_reason"] == finish_reason
    assert uncut["usage"]["completion_tokens"] == tokens


async def test_a_reply_that_was_whole_is_continued_with_nothing(sim):
    uncut = await sim.post(CHAT, messages=QUESTION, return_token_ids=True)
    ids = uncut["prompt_token_ids"] + uncut["choices"][0]["token_ids"][:-1]
    _, last = await sim.events(CHAT, messages=QUESTION, kv_transfer_params={"prompt_token_ids": ids})
    assert (last["choices"][0]["delta"], last["choices"][0]["finish_reason"]) == ({"content": ""}, "stop")


@pytest.mark.parametrize(
    ("enabled", "body"), [(False, {}), (True, {"echo": True}), (True, {"messages": PICTURE})]
)
async def test_a_server_that_ignores_the_ids_starts_over(start_sim, enabled, body):
    sim = await start_sim(enable_prompt_token_ids=enabled)
    uncut, _, resume = await cut_chat(sim, **body)
    again = await sim.post(CHAT, **{"messages": QUESTION, **body}, **resume, return_token_ids=True)
    assert (content(again), again["prompt_token_ids"]) == (content(uncut), uncut["prompt_token_ids"])


async def test_ids_continue_messages_and_responses(sim):
    _, rest, resume = await cut_chat(sim)
    message = await sim.post("/v1/messages", model="smol", messages=QUESTION, max_tokens=63 - CUT, **resume)
    response = await sim.post("/v1/responses", input=QUESTION, **resume)
    assert message["content"][0]["text"] == output_text(response) == rest


async def test_a_trailing_message_is_continued_on_chat_and_responses_but_not_on_messages(sim):
    uncut, rest, _ = await cut_chat(sim)
    begun = {"role": "assistant", "content": content(uncut).removesuffix(rest)}
    body = {"messages": [*QUESTION, begun], "continue_final_message": True, "add_generation_prompt": False}
    assert content(await sim.post(CHAT, **body)) == rest
    assert (await sim.post("/v1/messages", model="smol", **body, max_tokens=63 - CUT))["content"][0][
        "text"
    ] != rest
    for status, continues in (("incomplete", True), ("completed", False)):
        response = await sim.post("/v1/responses", input=[*QUESTION, {**begun, "status": status}])
        assert (output_text(response) == rest) is continues


async def test_a_completion_defaults_to_16_tokens_and_continues_from_text_or_ids(start_sim):
    sim = await start_sim(add_bos=True)
    [uncut] = (await sim.post("/v1/completions", prompt="Paris", return_token_ids=True))["choices"]
    assert (len(uncut["token_ids"]), uncut["finish_reason"]) == (16, "length")
    ids = uncut["prompt_token_ids"] + uncut["token_ids"][:CUT]
    for prompt in ("Paris" + uncut["text"][: 4 * CUT], ids):
        events = await sim.events(
            "/v1/completions", prompt=prompt, max_tokens=16 - CUT, return_token_ids=True
        )
        choices = [event["choices"][0] for event in events]
        first, *later = choices
        assert "".join(choice["text"] for choice in choices) == uncut["text"][4 * CUT :]
        assert len(first["prompt_token_ids"]) == len(ids)
        assert {choice["prompt_token_ids"] for choice in later} == {None}


@pytest.mark.parametrize(("add_bos", "counts"), [(False, [2, 2]), (True, [3, 2])])
async def test_tokenize_adds_a_special_token_unless_told_not_to(start_sim, add_bos, counts):
    sim = await start_sim(add_bos=add_bos)
    replies = [
        await sim.post("/tokenize", prompt="Paris", **way) for way in ({}, {"add_special_tokens": False})
    ]
    assert [reply["count"] for reply in replies] == counts


@pytest.mark.parametrize("extra", [{}, {"reasoning_effort": "low"}, {"documents": [{"text": "Figs."}]}])
async def test_tokenize_gives_a_chats_ids(sim, extra):
    probe = await sim.post(CHAT, messages=QUESTION, max_tokens=1, return_token_ids=True, **extra)
    tokenized = await sim.post("/tokenize", messages=QUESTION, **extra)
    assert tokenized["tokens"] == probe["prompt_token_ids"]


@pytest.mark.parametrize(("include_usage", "counts"), [(True, [0, 1, 2, 2]), (False, [])])
async def test_continuous_usage_comes_with_every_event_if_usage_is_included(sim, include_usage, counts):
    options = {"include_usage": include_usage, "continuous_usage_stats": True}
    events = await sim.events(CHAT, messages=QUESTION, max_tokens=2, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events if "usage" in event] == counts


async def test_a_response_gives_its_ids_and_echoes_its_request_id_and_metadata(sim):
    uncut, _, _ = await cut_chat(sim)
    body = {"request_id": "mine", "metadata": {"finish_reason": "abort"}, "enable_response_messages": True}
    events = await sim.events("/v1/responses", input=QUESTION, **body)
    first = events[0]["response"]
    last = events[-1]["response"]
    assert (first["id"], first["metadata"], first["input_messages"]) == ("mine", body["metadata"], None)
    assert last["input_messages"][0]["tokens"] == uncut["prompt_token_ids"]
    assert last["output_messages"][0]["tokens"] == uncut["choices"][0]["token_ids"]
    assert await (await sim.http.get("/v1/responses/mine")).json() == last


@pytest.mark.parametrize(
    "body",
    [
        {"continue_final_message": True},
        {"kv_transfer_params": {"prompt_token_ids": []}},
        {"kv_transfer_params": {"prompt_token_ids": [2**32]}},
        {"kv_transfer_params": {"prompt_token_ids": "1"}},
        {"min_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4},
    ],
)
async def test_bad_fields_get_400(sim, body):
    assert (await sim.post(CHAT, messages=QUESTION, **body))["error"]["code"] == 400
