"""OpenAI's Responses API, with the store that makes a follow-up depend on reaching the same server."""

import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web

from llmproxy.sim.bodies import (
    REPLY_OPENING,
    TURN_END,
    Body,
    json_reply,
    optional,
    positive,
    preamble,
    read_body,
    required,
    turns,
)
from llmproxy.sim.errors import ApiError
from llmproxy.sim.model import Generation, Model
from llmproxy.sim.streaming import named_event, new_id, stream

_MAX_STORED = 1024
_STATUS = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}


@dataclass
class _Response:
    generation: Generation
    # The conversation up to this reply, without the instructions, which a follow-up does not inherit.
    history: bytes
    echoed: Body
    id: str = field(default_factory=lambda: new_id("resp_"))
    item_id: str = field(default_factory=lambda: new_id("msg_"))
    created: int = field(default_factory=lambda: int(time.time()))

    def item(self, status: str, content: list[Body]) -> Body:
        return {
            "id": self.item_id,
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def pending(self) -> Body:
        return {
            "id": self.id,
            "created_at": self.created,
            "model": self.generation.model,
            "object": "response",
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            **self.echoed,
        }

    def current(self) -> Body:
        sequence = self.generation.sequence
        if not sequence.finished:
            return {**self.pending(), "status": "in_progress" if sequence.output_tokens else "queued"}
        status = _STATUS[self.generation.finish_reason]
        return {
            **self.pending(),
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self.item("completed", [_text_part(self.generation.text)])],
            "usage": {
                "input_tokens": sequence.prompt_tokens,
                "input_tokens_details": {"cached_tokens": sequence.cached_tokens},
                "output_tokens": sequence.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sequence.prompt_tokens + sequence.output_tokens,
            },
        }


class Responses:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._stored: dict[str, _Response] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/responses", self._create),
            web.get("/v1/responses/{id}", self._retrieve),
            web.post("/v1/responses/{id}/cancel", self._cancel),
        ]

    async def _create(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        response = self._prepare(body)
        if body.get("store") is not False:
            self._store(response)
        elif body.get("background"):
            raise ApiError(400, "background can only be used when `store` is true.", "background")
        if body.get("background") and not body.get("stream"):
            self._model.start(response.generation)
            return json_reply(response.current())
        with self._model.running(response.generation):
            if body.get("stream"):
                return await stream(request, self._events(response))
            await response.generation.wait()
        return json_reply(response.current())

    async def _retrieve(self, request: web.Request) -> web.Response:
        return json_reply(self._find(request.match_info["id"]).current())

    async def _cancel(self, request: web.Request) -> web.Response:
        response = self._find(request.match_info["id"])
        if response.generation.sequence.finished:
            raise ApiError(400, "Cannot cancel a response that has ended.", "response_id")
        self._model.engine.abort(response.generation.sequence)
        return json_reply(response.current())

    def _prepare(self, body: Body) -> _Response:
        history = b""
        if previous_id := optional(body, "previous_response_id", str):
            previous = self._find(previous_id)
            history = previous.history + previous.generation.text.encode() + TURN_END
        text = body.get("input")
        items = (
            [{"role": "user", "content": text}] if isinstance(text, str) else required(body, "input", list)
        )
        history += turns(items) + REPLY_OPENING
        limit = positive(body, "max_output_tokens")
        generation = self._model.prepare(body, preamble(body, "instructions") + history, limit)
        echoed = {
            "background": bool(body.get("background")),
            "instructions": optional(body, "instructions", str),
            "max_output_tokens": limit,
            "previous_response_id": previous_id,
        }
        return _Response(generation, history, echoed)

    def _store(self, response: _Response) -> None:
        self._stored[response.id] = response
        if len(self._stored) > _MAX_STORED:
            del self._stored[next(iter(self._stored))]

    def _find(self, response_id: str) -> _Response:
        if response_id not in self._stored:
            raise ApiError(404, f"Response with id '{response_id}' not found.", "response_id")
        return self._stored[response_id]

    async def _events(self, response: _Response) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def event(name: str, **fields: object) -> bytes:
            return named_event(f"response.{name}", sequence_number=next(numbers), **fields)

        # On this route alone, events go out before the first token.
        yield event("created", response=response.pending()) + event(
            "in_progress", response=response.pending()
        )
        place = {"item_id": response.item_id, "output_index": 0, "content_index": 0}
        opening = event("output_item.added", output_index=0, item=response.item("in_progress", []))
        opening += event("content_part.added", **place, part=_text_part(""))
        async for text, _ in response.generation.pieces(self._model.settings.tokens_per_event):
            yield opening + event("output_text.delta", **place, delta=text, logprobs=[])
            opening = b""
        part = _text_part(response.generation.text)
        yield event("output_text.done", **place, text=part["text"], logprobs=[])
        yield event("content_part.done", **place, part=part)
        yield event("output_item.done", output_index=0, item=response.item("completed", [part]))
        yield event("completed", response=response.current())


def _text_part(text: str) -> Body:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
