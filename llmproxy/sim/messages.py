"""Anthropic's Messages API."""

from collections.abc import AsyncIterator

from aiohttp import web

from llmproxy.sim.bodies import Body, json_reply, positive, read_body, required
from llmproxy.sim.errors import GenerationError, SchemaError, TransferError
from llmproxy.sim.generation import Generation
from llmproxy.sim.hints import read_hints
from llmproxy.sim.model import Model
from llmproxy.sim.prompts import forwarded_prompt
from llmproxy.sim.streaming import named_event, new_id, stream
from llmproxy.sim.template import REPLY_OPENING, preamble, read_messages, turns
from llmproxy.sim.tokens import count_tokens


class Messages:
    def __init__(self, model: Model) -> None:
        self._model = model

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/messages", self._create), web.post("/v1/messages/count_tokens", self._count)]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        required(body, "model", str)
        rendered = _prompt(body)
        required(body, "max_tokens", int)
        prompt = forwarded_prompt(body, body["messages"], self._model.settings) or rendered
        limit = positive(body, "max_tokens")
        if body.get("cache_salt") == "":
            raise SchemaError("`cache_salt` cannot be empty.", "cache_salt")
        generation = self._model.prepare(body, prompt, limit, hints=read_hints(request, body))
        with self._model.running(generation):
            if body.get("stream"):
                return await stream(request, self._events(generation))
            await generation.wait()
        message = _empty_message(generation)
        message["content"] = [{"type": "text", "text": generation.text}]
        message["usage"] = _usage(generation)
        if stop_reason := _stop_reason(generation):
            message["stop_reason"] = stop_reason
        else:
            del message["stop_reason"]
        if generation.transfer_params:
            message["kv_transfer_params"] = generation.transfer_params
        return json_reply(message)

    async def _count(self, request: web.Request) -> web.Response:
        body = await read_body(request)
        self._model.resolve(body)
        tokens = count_tokens(_prompt(body))
        return json_reply({"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}})

    async def _events(self, generation: Generation) -> AsyncIterator[bytes]:
        def start() -> bytes:
            """Its usage has the cache's hit, so it is written only once the request has been admitted."""
            return named_event("message_start", message=_empty_message(generation))

        block_start = named_event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        opened = False
        try:
            async for delta in generation.deltas(self._model.settings.tokens_per_event):
                if delta.text:
                    text = {"type": "text_delta", "text": delta.text}
                    opening = b"" if opened else start() + block_start
                    yield opening + named_event("content_block_delta", index=0, delta=text)
                    opened = True
        except GenerationError as error:
            if isinstance(error, TransferError):
                yield start()
            elif opened:
                yield named_event("content_block_stop", index=0)
            yield named_event("error", error=error.anthropic_error())
            return
        if generation.aborted_before_first_token:
            # vLLM reports this abort as a turn that ended normally with no content.
            yield start() + _closing(generation, "end_turn")
        else:
            yield named_event("content_block_stop", index=0) + _closing(generation, _stop_reason(generation))


def _prompt(body: Body) -> bytes:
    """This route always opens a new turn, even after a message of the assistant."""
    return preamble(body, "system") + turns(read_messages(body)) + REPLY_OPENING


def _closing(generation: Generation, stop_reason: str | None) -> bytes:
    delta = {"stop_reason": stop_reason, "stop_sequence": None}
    return named_event("message_delta", delta=delta, usage=_usage(generation)) + named_event("message_stop")


def _empty_message(generation: Generation) -> Body:
    return {
        "id": new_id("chatcmpl-"),
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": generation.model,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {**_usage(generation), "output_tokens": 0},
    }


def _stop_reason(generation: Generation) -> str | None:
    return None if generation.finish_reason == "abort" else "max_tokens"


def _usage(generation: Generation) -> Body:
    """Anthropic's `input_tokens` leaves out what was read from the cache."""
    sequence = generation.sequence
    return {
        "input_tokens": sequence.prompt_tokens - sequence.cached_tokens,
        "output_tokens": sequence.output_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": sequence.cached_tokens,
    }
