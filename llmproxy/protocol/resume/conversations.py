"""Each API's request as a conversation that a server's template makes a prompt of."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

import orjson

from llmproxy.protocol.replies.facts import Json, Output, as_count, as_object
from llmproxy.protocol.resume.messages_as_chat import Wording, as_chat, wordings_of
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.server import CHAT_PATH, Server, token_ids
from llmproxy.protocol.rewrite import edit_members
from llmproxy.protocol.routes import RESPONSES_PATH

P = ParamSpec("P")
T = TypeVar("T")

_ONE_CHAT_TOKEN: Json = {
    **dict.fromkeys(("stream_options", "min_tokens", "max_completion_tokens")),
    "stream": False,
    "max_tokens": 1,
    "return_token_ids": True,
}
_ONE_RESPONSE_TOKEN: Json = {
    "min_tokens": None,
    "stream": False,
    "max_output_tokens": 1,
    "enable_response_messages": True,
}


class Original(Protocol):
    """The request's body, which may be too large to work on in the event loop."""

    async def apply(self, work: Callable[Concatenate[bytes, P], T], *args: P.args, **kw: P.kwargs) -> T: ...


class Rendering(NamedTuple):
    """The prompt that a server has made of a request."""

    length: int  # In tokens.
    ids: list[int]
    first: list[int]  # The token that the model wrote next.
    text: str = ""  # llama.cpp shows this, and no ids.


class Conversation(ABC):
    """Writes the client's request with `changes`, and with `final` as an unfinished last message."""

    def __init__(self, original: Original) -> None:
        self._original = original

    @abstractmethod
    async def body(self, changes: Json, final: Output | None) -> bytes: ...

    @abstractmethod
    async def render(self, server: Server, changes: Json, final: Output | None) -> Rendering:
        """Asks for one token, which also warms the cache. `/tokenize` ignores members that templates use."""

    async def first_prompt(self, server: Server) -> Rendering:
        """Gives the prompt that the reply began from."""
        return await self.render(server, {}, None)


class ChatConversation(Conversation):
    async def body(self, changes: Json, final: Output | None) -> bytes:
        return await self._original.apply(_chat_body, changes, final)

    async def render(self, server: Server, changes: Json, final: Output | None) -> Rendering:
        body = await self.body(changes | _ONE_CHAT_TOKEN, final)
        reply = await server.ask(CHAT_PATH, body)
        if reply.get("prompt_token_ids"):
            ids = token_ids(reply["prompt_token_ids"])
            return Rendering(len(ids), ids, _list(_first_of(reply.get("choices")).get("token_ids")))
        text = (await server.ask("/apply-template", body)).get("prompt")
        length = as_count(as_object(reply.get("usage")).get("prompt_tokens"))
        if not (length and isinstance(text, str)):
            raise NotResumable(Obstacle.UNSUPPORTED, "the server does not show its prompts")
        return Rendering(length, [], [], text)


class MessagesConversation(ChatConversation):
    """A Messages request sent as a chat, since Messages neither continues a message nor shows its prompt."""

    _wording: Wording

    def __init__(self, original: Original, prompt_tokens: int) -> None:
        super().__init__(original)
        self._prompt_tokens = prompt_tokens

    async def body(self, changes: Json, final: Output | None) -> bytes:
        return await self._original.apply(_messages_body, self._wording, changes, final)

    async def first_prompt(self, server: Server) -> Rendering:
        """The first server gave only its prompt's length, so no other prompt of that length may be left."""
        for rivals in await self._original.apply(wordings_of):
            fitting = {each: prompt for each in rivals if (prompt := await self._if_it_fits(each, server))}
            if len({(tuple(prompt.ids), prompt.text) for prompt in fitting.values()}) > 1:
                break
            if fitting:
                self._wording, prompt = fitting.popitem()
                return prompt
        raise NotResumable(Obstacle.MISMATCH, "no chat is sure to have the prompt of the Messages request")

    async def _if_it_fits(self, wording: Wording, server: Server) -> Rendering | None:
        self._wording = wording
        try:
            prompt = await self.render(server, {}, None)
        except NotResumable as refusal:
            if refusal.obstacle is not Obstacle.UNSUPPORTED:
                raise
            return None  # A template refuses the wordings that vLLM does not use with it.
        return prompt if prompt.length == self._prompt_tokens else None


class ResponsesConversation(Conversation):
    async def body(self, changes: Json, final: Output | None) -> bytes:
        return await self._original.apply(_responses_body, changes, final)

    async def render(self, server: Server, changes: Json, final: Output | None) -> Rendering:
        reply = await server.ask(RESPONSES_PATH, await self.body(changes | _ONE_RESPONSE_TOKEN, final))
        ids = token_ids(_first_of(reply.get("input_messages")).get("tokens"))
        return Rendering(len(ids), ids, _list(_first_of(reply.get("output_messages")).get("tokens")))


def _chat_body(body: bytes, changes: Json, final: Output | None) -> bytes:
    # The client has had its prompt's text, and asking for that makes vLLM ignore ids.
    changes = changes | {"return_prompt_text": None}
    if final:
        fields = orjson.loads(body)
        messages, text = _list(fields.get("messages")), final.text
        if fields.get("continue_final_message") and isinstance(begun := messages[-1].get("content"), str):
            message = messages.pop() | {"content": begun + text}
        else:
            message = {"role": "assistant", "content": text}
        messages.append(message | {"reasoning": final.reasoning} if final.reasoning else message)
        changes |= {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    return edit_members(body, changes)


def _messages_body(body: bytes, wording: Wording, changes: Json, final: Output | None) -> bytes:
    return _chat_body(as_chat(body, wording), changes, final)


def _responses_body(body: bytes, changes: Json, final: Output | None) -> bytes:
    # The next server would store only its own part of the text. And how much of a prompt it truncates
    # depends on the output's limit, so a request for one token would prove nothing.
    changes = changes | {"store": False, "request_id": None, "truncation": None}
    if final:
        given = orjson.loads(body).get("input")
        items = given if isinstance(given, list) else [{"role": "user", "content": given}]
        if final.reasoning:
            thought = {"type": "reasoning_text", "text": final.reasoning}
            items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": [thought]})
        part = {"type": "output_text", "text": final.text, "annotations": []}
        message = {"type": "message", "id": "msg_0", "role": "assistant", "status": "incomplete"}
        changes["input"] = [*items, message | {"content": [part]}]
    return edit_members(body, changes)


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _first_of(value: object) -> Json:
    return as_object(next(iter(_list(value)), None))
