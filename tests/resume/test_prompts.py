"""Servers that the real ones in the tests cannot stand for: other tokenizers, templates and parsers."""

import json

import pytest

from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.stream import EventStream
from llmproxy.protocol.resume.completions import ChatContinuation
from llmproxy.protocol.resume.conversations import MessagesConversation
from llmproxy.protocol.resume.obstacles import NotResumable
from llmproxy.protocol.resume.seam import back_up
from llmproxy.protocol.resume.terms import read_terms
from llmproxy.protocol.routes import Api
from tests.resume.streams import body_for

THINK, END_THINK = 1, 2


def ids_of(text):
    return list(text.replace("<think>", chr(THINK)).replace("</think>", chr(END_THINK)).encode())


class Engine:
    """Each byte is a token, and so is each marker. It takes token ids, and continues a last message."""

    def __init__(self, prompt, first_token, word_mark=""):
        self._prompt, self._first, self._word_mark = prompt, first_token, word_mark

    async def ask(self, path, body):
        fields = json.loads(body)
        if path == "/tokenize":
            return {"tokens": ids_of(self._word_mark + fields["prompt"])}
        if path == "/detokenize":
            text = bytes(fields["tokens"]).decode()
            return {"prompt": text.replace(chr(THINK), "<think>").replace(chr(END_THINK), "</think>")}
        if path == "/v1/responses":
            return {"usage": {"input_tokens": len(fields["kv_transfer_params"]["prompt_token_ids"])}}
        final = fields["messages"][-1]["content"] if fields.get("continue_final_message") else ""
        rendered = ids_of(self._prompt.format(effort=fields.get("reasoning_effort")) + final)
        ids = fields.get("kv_transfer_params", {}).get("prompt_token_ids", rendered)
        return {"prompt_token_ids": ids, "choices": [{"token_ids": ids_of(self._first)}]}


class Original:
    def __init__(self, body):
        self.body = json.dumps(body).encode()

    async def apply(self, work, *args):
        return work(self.body, *args)


def chunk(delta, **members):
    return {"model": "m", "choices": [{"index": 0, "delta": delta}], **members}


def cut_after(*deltas, **fields):
    stream = EventStream(reader_for(Api.CHAT))
    stream.feed(b"".join(b"data: %b\n\n" % json.dumps(chunk(delta)).encode() for delta in deltas))
    original = Original(body_for(Api.CHAT, tokens=100, **fields))
    return ChatContinuation(original, read_terms(original.body, Api.CHAT, []), stream.reader)


@pytest.mark.parametrize(
    ("engine", "deltas", "sent", "left"),
    [
        (Engine("Q", "<think>"), [{"reasoning": "a"}, {"reasoning": "b"}], "Q<think>ab", 97),
        (Engine("Q<think>", "a"), [{"reasoning_content": "ab"}], "Q<think>ab", 98),
        (Engine("Q", "<think>"), [{"reasoning": "a"}, {"content": "b"}], "Q<think>a</think>b", 96),
    ],
)
async def test_the_next_server_gets_the_reasoning_as_the_model_wrote_it(engine, deltas, sent, left):
    body = json.loads(await cut_after(*deltas).prepare(engine))
    assert (body["kv_transfer_params"]["prompt_token_ids"], body["max_tokens"]) == (ids_of(sent), left)


async def test_a_model_with_other_markers_is_not_continued():
    with pytest.raises(NotResumable, match="does not open its reasoning"):
        await cut_after({"reasoning": "a"}).prepare(Engine("Q", "["))


async def test_reasoning_with_a_budget_that_would_start_again_is_not_continued():
    with pytest.raises(NotResumable, match="a budget"):
        cut_after({"reasoning": "a"}, thinking_token_budget=50)


async def test_reasoning_never_comes_out_as_the_answer():
    continuation = cut_after({"reasoning": "a"})
    await continuation.prepare(Engine("Q", "<think>"))
    with pytest.raises(NotResumable, match="whether reasoning has ended"):
        continuation.splice(chunk({"content": "b"}, usage={"prompt_tokens": len(ids_of("Q<think>a"))}))


async def test_a_tokenizer_that_adds_a_space_gets_a_last_message_instead_of_ids():
    body = json.loads(await cut_after({"content": "ab"}).prepare(Engine("Q", "c", word_mark=" ")))
    assert ("kv_transfer_params" in body, body["messages"][-1]["content"]) == (False, "ab")


async def test_messages_goes_on_with_the_effort_that_gave_the_first_prompt():
    request = Original(body_for(Api.MESSAGES, thinking={"type": "disabled"}))
    prompt = await MessagesConversation(request, len("low")).first_prompt(Engine("{effort}", "a"))
    assert prompt.ids == ids_of("low")


async def test_messages_is_not_continued_if_two_prompts_have_the_length_of_the_first():
    request = Original(body_for(Api.MESSAGES, thinking={"type": "between_tools"}))
    with pytest.raises(NotResumable, match="no chat is sure"):
        await MessagesConversation(request, 3).first_prompt(Engine("{effort:.3}", "a"))


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("one two Ba", "one two"),
        ("one two \n", "one"),
        ("Ba", ""),
        ("so the Final Ans", "so the"),
        ("so theFinal Ans", "so"),
    ],
)
def test_with_stop_the_last_word_and_any_begun_stop_string_are_written_again(text, given):
    assert back_up(text, ["Final Answer:"]) == given
