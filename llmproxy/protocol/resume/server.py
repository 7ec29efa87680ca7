"""The questions that a continuation puts to the server that is to take a stream over."""

from typing import NamedTuple, Protocol

import orjson

from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.routes import RESPONSES_PATH

CHAT_PATH = "/v1/chat/completions"
PENALTIES = ("presence_penalty", "frequency_penalty")
_TRIAL_IDS = (0, 0)  # Every vocabulary has this id, and no template makes so short a prompt.
_TAIL = 16  # Text that is added to a prompt changes the tokens of no more than its end.


class Server(Protocol):
    async def ask(self, path: str, body: bytes) -> Json:
        """Posts a request, and gives its reply. Of a stream it gives the last event."""


class Traits(NamedTuple):
    """What a server's flags and version mean for a continuation."""

    takes_ids: bool | None = None  # Whether ids may stand in for a conversation. None if it does not say.
    penalties: tuple[str, ...] = ()  # Its generation config applies these unless a request sets them.
    says_incomplete: bool = True  # Before 0.33, vLLM ends even a response at its limit as completed.


def traits_request(model: str, cache_salt: str = "", *, stream: bool = True) -> bytes:
    """Asks the Responses API for one token, because only its replies show the settings that were used."""
    body = {
        "input": "Please say hello.",
        "max_output_tokens": 1,
        "store": False,
        "stream": stream,
        "kv_transfer_params": {"prompt_token_ids": _TRIAL_IDS},
    }
    return orjson.dumps(body | _given(model=model, cache_salt=cache_salt))


def read_traits(answer: Json) -> Traits:
    """`answer` is the response to `traits_request`, or the last event of its stream."""
    response = as_object(answer.get("response", answer))
    length = as_object(response.get("usage")).get("input_tokens")
    return Traits(
        takes_ids=length == len(_TRIAL_IDS) if length else None,
        penalties=tuple(name for name in PENALTIES if response.get(name)),
        says_incomplete=(answer.get("type"), response.get("status")) != ("response.completed", "incomplete"),
    )


async def ask_for_traits(server: Server, model: str, cache_salt: str) -> Traits:
    try:
        return read_traits(await server.ask(RESPONSES_PATH, traits_request(model, cache_salt)))
    except NotResumable as refusal:
        if refusal.obstacle is not Obstacle.UNSUPPORTED:
            raise
        return Traits()  # It lacks that API.


class Tokenizer:
    """A server's tokenizer. Where vLLM and llama.cpp name a member differently, both names are used."""

    def __init__(self, server: Server, model: str) -> None:
        self._server = server
        self._model = _given(model=model)

    async def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if not text:
            return []
        body = {"prompt": text, "add_special_tokens": add_special_tokens}
        body |= {"content": text, "add_special": add_special_tokens}
        return token_ids((await self._ask("/tokenize", body)).get("tokens"))

    async def text_added(self, prompt: list[int], longer: list[int]) -> str | None:
        """Gives the text by which `longer` goes on after `prompt`, or None if it does not begin with it.

        Ids cannot be compared at the joint, since one text has several ways to be split into tokens.
        """
        shared = max(len(prompt) - _TAIL, 0)
        if longer[:shared] != prompt[:shared]:
            return None
        return added_to(await self._decode(prompt[shared:]), await self._decode(longer[shared:]))

    async def _decode(self, ids: list[int]) -> str:
        answer = await self._ask("/detokenize", {"tokens": ids})
        if not isinstance(text := answer.get("prompt", answer.get("content")), str):
            raise NotResumable(Obstacle.UNSUPPORTED, "the server gave no text for token ids")
        return text

    async def _ask(self, path: str, body: Json) -> Json:
        return await self._server.ask(path, orjson.dumps(body | self._model))


def added_to(text: str, longer: str) -> str | None:
    return longer.removeprefix(text) if longer.startswith(text) else None


def token_ids(value: object) -> list[int]:
    if not (isinstance(value, list) and value and set(map(type, value)) == {int}):
        raise NotResumable(Obstacle.UNSUPPORTED, "the server gave no token ids")
    return value


def _given(**members: str) -> Json:
    return {name: value for name, value in members.items() if value}
