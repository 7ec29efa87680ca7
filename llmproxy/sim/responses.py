"""OpenAI's Responses API, with the store that makes a follow-up depend on reaching the same server."""

import itertools
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from aiohttp import web

from llmproxy.sim.bodies import Body, json_reply, optional, positive, read_body, required
from llmproxy.sim.errors import ApiError
from llmproxy.sim.generation import Generation
from llmproxy.sim.hints import Hints, read_hints
from llmproxy.sim.model import Model
from llmproxy.sim.prompts import forwarded_prompt
from llmproxy.sim.sequence import Ending
from llmproxy.sim.streaming import named_event, new_id, stream
from llmproxy.sim.template import REPLY_OPENING, TURN_END, continued_turns, preamble, turns
from llmproxy.sim.tokens import count_tokens, pad, readable, token_ids

_MAX_STORED = 1024
_INVALID = "invalid_request_error"


@dataclass
class _Response:
    id: str
    generation: Generation
    # This is the conversation up to the reply, without the instructions, which a follow-up does not inherit.
    history: bytes
    echoed: Body
    with_messages: bool
    cancelled: bool = False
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
            "input_messages": None,
            "output_messages": None,
            **self.echoed,
        }

    def current(self) -> Body:
        sequence = self.generation.sequence
        if not sequence.finished:
            return {**self.pending(), "status": "in_progress" if sequence.output_tokens else "queued"}
        status = self._final_status()
        parts = [_text_part(self.generation.text)] if sequence.output_tokens else []
        body = {
            **self.pending(),
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self.item("incomplete" if status == "incomplete" else "completed", parts)],
            "usage": {
                "input_tokens": sequence.prompt_tokens,
                "input_tokens_details": {"cached_tokens": sequence.cached_tokens},
                "output_tokens": sequence.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sequence.total_tokens,
            },
        }
        if self.generation.transfer_params:
            body["kv_transfer_params"] = self.generation.transfer_params
        if self.with_messages:
            # These come last, as in vLLM, which is where the proxy looks for them.
            del body["input_messages"], body["output_messages"]
            body["input_messages"] = [_raw_message(readable(sequence.prompt), sequence.prompt)]
            said = [_raw_message(self.generation.text, self.generation.tokens)]
            body["output_messages"] = said if sequence.output_tokens else []
        return body

    def _final_status(self) -> str:
        if self.cancelled:
            return "cancelled"
        if self.generation.sequence.ending is Ending.TRANSFER_FAILED:
            return "failed"
        # vLLM reports a reply that its engine aborted as completed.
        return "incomplete" if self.generation.finish_reason == "length" else "completed"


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
        response = self._prepare(body, read_hints(request, body))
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
        response.cancelled = True
        response.generation.rank.abort(response.generation.sequence)
        return json_reply(response.current())

    def _prepare(self, body: Body, hints: Hints) -> _Response:
        history = b""
        if previous_id := optional(body, "previous_response_id", str):
            previous = self._find(previous_id)
            history = pad(previous.history + previous.generation.text.encode()) + TURN_END
        text = body.get("input")
        items = (
            [{"role": "user", "content": text}] if isinstance(text, str) else required(body, "input", list)
        )
        messages = _as_messages(items)
        history += continued_turns(messages) if _ends_unfinished(items) else turns(messages) + REPLY_OPENING
        prompt = (
            forwarded_prompt(body, items, self._model.settings) or preamble(body, "instructions") + history
        )
        limit = positive(body, "max_output_tokens")
        generation = self._model.prepare(body, prompt, limit, hints=hints)
        echoed = {
            "background": bool(body.get("background")),
            "instructions": optional(body, "instructions", str),
            "max_output_tokens": limit or self._model.settings.context_tokens - count_tokens(prompt),
            "metadata": _metadata(body),
            "previous_response_id": previous_id,
        }
        response_id = optional(body, "request_id", str) or new_id("resp_")
        with_messages = bool(optional(body, "enable_response_messages", bool))
        return _Response(response_id, generation, history, echoed, with_messages)

    def _store(self, response: _Response) -> None:
        if response.id in self._stored:
            self._evict(response.id)
        elif len(self._stored) == _MAX_STORED:
            self._evict(next(iter(self._stored)))
        self._stored[response.id] = response

    def _evict(self, response_id: str) -> None:
        response = self._stored.pop(response_id)
        # Nobody can fetch it any more, and no connection bounds the number of background requests.
        if response.echoed["background"]:
            response.generation.rank.abort(response.generation.sequence)

    def _find(self, response_id: str) -> _Response:
        if response_id not in self._stored:
            raise ApiError(404, f"Response with id '{response_id}' not found.", "response_id", kind=_INVALID)
        return self._stored[response_id]

    async def _events(self, response: _Response) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def event(name: str, **fields: object) -> bytes:
            return named_event(f"response.{name}", sequence_number=next(numbers), **fields)

        # On this route alone, events go out before the first token.
        pending = response.pending()
        yield event("created", response=pending) + event("in_progress", response=pending)
        generation = response.generation
        place = {"item_id": response.item_id, "output_index": 0, "content_index": 0}
        opened = False
        async for delta in generation.deltas(self._model.settings.tokens_per_event):
            if not delta.text:
                continue
            events = b""
            if not opened:
                events += event("output_item.added", output_index=0, item=response.item("in_progress", []))
                events += event("content_part.added", **place, part=_text_part(""))
                opened = True
            yield events + event("output_text.delta", **place, delta=delta.text, logprobs=[])
        final = response.current()
        ending = "incomplete" if final["status"] == "incomplete" else "completed"
        if not opened:
            yield event(ending, response={**final, "output": []})
            return
        part = _text_part(generation.text)
        yield event("output_text.done", **place, text=part["text"], logprobs=[])
        yield event("content_part.done", **place, part=part)
        yield event("output_item.done", output_index=0, item=response.item(ending, [part]))
        yield event(ending, response=final)


def _ends_unfinished(items: list[object]) -> bool:
    last = items[-1] if items else None
    if not isinstance(last, dict):
        return False
    can_continue = last.get("type", "message") in ("message", "reasoning")
    return can_continue and last.get("status") in ("in_progress", "incomplete")


def _as_messages(items: list[object]) -> list[object]:
    """Joins each reasoning item and the assistant's message after it into one message."""
    messages: list[object] = []
    thought: Body | None = None
    for item in items:
        if isinstance(item, dict) and item.get("type") == "reasoning":
            parts = optional(item, "content", list) or []
            text = "".join(required(part, "text", str) for part in parts if isinstance(part, dict))
            thought = {"role": "assistant", "reasoning": text}
            messages.append(thought)
            continue
        if thought and isinstance(item, dict) and item.get("role") == "assistant":
            thought["content"] = item.get("content")
        else:
            messages.append(item)
        thought = None
    return messages


def _metadata(body: Body) -> Body | None:
    metadata = optional(body, "metadata", dict)
    if metadata and not all(isinstance(value, str) for value in metadata.values()):
        raise ApiError(400, "The values of `metadata` must be strings.", "metadata")
    return metadata


def _raw_message(text: str, tokens: bytes) -> Body:
    return {"message": text, "tokens": token_ids(tokens), "type": "raw_message_tokens"}


def _text_part(text: str) -> Body:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
