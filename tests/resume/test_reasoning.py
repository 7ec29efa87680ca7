"""A reply that reasons goes on with the markers that the engine's parser took out of it."""

import json

import pytest

from llmproxy.protocol.replies import reader_for
from llmproxy.protocol.replies.stream import EventStream
from llmproxy.protocol.resume.completions import ChatContinuation
from llmproxy.protocol.resume.obstacles import NotResumable
from llmproxy.protocol.resume.terms import read_terms
from llmproxy.protocol.routes import Api
from tests.resume.streams import body_for

THINK, END_THINK = 1, 2


def ids_of(text):
    return list(text.replace("<think>", chr(THINK)).replace("</think>", chr(END_THINK)).encode())


class Engine:
    """Each byte is a token, and so is each marker."""

    def __init__(self, prompt, first_token):
        self._probe = {"prompt_token_ids": ids_of(prompt), "choices": [{"token_ids": ids_of(first_token)}]}

    async def ask(self, path, body):
        return {"tokens": ids_of(json.loads(body)["prompt"])} if path == "/tokenize" else self._probe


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
    return ChatContinuation(original, read_terms(original.body, Api.CHAT, ["stop"]), stream.reader, False)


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


@pytest.mark.parametrize("fields", [{"stop": ["END"]}, {"thinking_token_budget": 50}])
async def test_reasoning_with_a_limit_that_would_start_again_is_not_continued(fields):
    with pytest.raises(NotResumable, match="`stop` or a budget"):
        await cut_after({"reasoning": "a"}, **fields).prepare(Engine("Q", "<think>"))


async def test_reasoning_never_comes_out_as_the_answer():
    continuation = cut_after({"reasoning": "a"})
    await continuation.prepare(Engine("Q", "<think>"))
    with pytest.raises(NotResumable, match="whether the reasoning has ended"):
        continuation.splice(chunk({"content": "b"}, usage={"prompt_tokens": len(ids_of("Q<think>a"))}))
