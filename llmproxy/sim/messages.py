"""Anthropic's Messages API."""

from collections.abc import AsyncIterator

from aiohttp import web

from llmproxy.sim.bodies import Body, chat_prompt, json_reply, positive, read_body, required
from llmproxy.sim.model import Generation, Model
from llmproxy.sim.streaming import named_event, new_id, stream
from llmproxy.sim.tokens import count_tokens


class Messages:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._create), web.post("/v1/messages/count_tokens", self._count)]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        required(body, "max_tokens", int)
        generation = self._model.prepare(body, chat_prompt(body), positive(body, "max_tokens"))
        with self._model.running(generation):
            if body.get("stream"):
                return await stream(request, self._events(generation))
            await generation.wait()
        content = [{"type": "text", "text": generation.text}]
        ending = {"stop_reason": _stop_reason(generation), "usage": _usage(generation)}
        return json_reply({**_empty_message(generation), "content": content, **ending})

    async def _count(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        self._model.resolve(body)
        return json_reply({"input_tokens": count_tokens(chat_prompt(body))})

    async def _events(self, generation: Generation) -> AsyncIterator[bytes]:
        opening = named_event("message_start", message=_empty_message(generation))
        opening += named_event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        async for text, _ in generation.pieces(self._model.settings.tokens_per_event):
            delta = {"type": "text_delta", "text": text}
            yield opening + named_event("content_block_delta", index=0, delta=delta)
            opening = b""
        yield named_event("content_block_stop", index=0)
        yield named_event(
            "message_delta", delta={"stop_reason": _stop_reason(generation)}, usage=_usage(generation)
        )
        yield named_event("message_stop")


def _empty_message(generation: Generation) -> Body:
    return {
        "id": new_id("chatcmpl-"),
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": generation.model,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": generation.sequence.prompt_tokens, "output_tokens": 0},
    }


def _stop_reason(generation: Generation) -> str | None:
    return None if generation.sequence.aborted else "max_tokens"


def _usage(generation: Generation) -> Body:
    """Anthropic's `input_tokens` leaves out what was read from the cache."""
    sequence = generation.sequence
    return {
        "input_tokens": sequence.prompt_tokens - sequence.cached_tokens,
        "output_tokens": sequence.output_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": sequence.cached_tokens,
    }
