"""Continues OpenAI's Responses API. The next server's first message goes on in the item that is open.

The next server would store only its own part of the text, so it is told not to store the response.
"""

from llmproxy.protocol.replies.facts import Json, Output, Usage, as_count, as_object
from llmproxy.protocol.resume.continuation import (
    Continuation,
    Server,
    named_event,
    not_plain_text,
    token_ids,
    tool_call_begun,
)
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.rewrite import edit_members

_PATH = "/v1/responses"
_OPENING = ("response.created", "response.queued", "response.in_progress")
_CLOSING = ("response.completed", "response.incomplete")
_UNSTORED: Json = {"store": False, "request_id": None}
_ONE_TOKEN: Json = {**_UNSTORED, "stream": False, "max_output_tokens": 1}
# The closing event has these as the request that the client sent gave them.
_OF_THE_REQUEST = ("id", "created_at", "max_output_tokens", "store", "kv_transfer_params")


class ResponsesContinuation(Continuation):
    _item: Json  # The message that was cut.
    _is_item_open = True
    _continues_item: bool | None = None  # Whether the server's first item is the rest of ours, once known.

    def splice(self, data: Json) -> bytes:
        kind = data.get("type")
        if kind in _OPENING:
            self._check_model(self._response.get("model"), as_object(data.get("response")).get("model"))
            return b""
        if kind in _CLOSING:
            self.is_finished = True
            return self._close_item() + self._event(data | {"response": self._whole_response(data)})
        if self._continues_item is None:
            self._continues_item = self._is_rest_of_item(data)
        index = as_count(data.get("output_index"))
        if self._continues_item and index == 0:
            is_text = kind == "response.output_text.delta"
            return self._text_event(self._pass(Output(str(data.get("delta") or ""))).text) if is_text else b""
        if index is not None and not self._continues_item:
            data = data | {"output_index": index + 1}
        return self._close_item() + self._event(data)

    def closing(self) -> bytes:
        response = self._response | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        # vLLM calls its last event this, whatever the response's status.
        return self.splice({"type": "response.completed", "response": response})

    @property
    def _response(self) -> Json:
        return as_object(self._first.get("response"))

    def _read_delivered(self, events: list[Json]) -> None:
        items = [as_object(data.get("item")) for data in events if "item" in data]
        kinds = {item.get("type") for item in items}
        if "reasoning" in kinds:
            raise NotResumable(Obstacle.REASONING, "reasoning cannot be continued on the Responses API")
        if kinds - {"message"}:
            raise tool_call_begun()
        structure = [data.get("type") for data in events if data.get("type") not in _OPENING]
        if structure != ["response.output_item.added", "response.content_part.added"] or not self._response:
            raise not_plain_text()
        self._item = items[0]

    async def _ask_for(self, prefix: str, server: Server) -> Json:
        if not self._is_item_open:
            raise tool_call_begun()
        self._continues_item = None
        probe = await self._ask_for_one_token({"enable_response_messages": True}, server)
        messages = probe.get("input_messages")
        is_one = isinstance(messages, list) and len(messages) == 1
        prompt = token_ids(as_object(messages[0]).get("tokens") if messages and is_one else None)
        changes = await self._by_ids(prompt, [], prefix, server)
        # A stream counts its prompt only in its last event, so the ids are tried first.
        trial = await self._ask_for_one_token(changes, server)
        self._check_prompt_tokens(as_object(trial.get("usage")).get("input_tokens"))
        return changes | _UNSTORED

    async def _ask_for_one_token(self, changes: Json, server: Server) -> Json:
        return await server.ask(_PATH, await self._original.apply(edit_members, changes | _ONE_TOKEN))

    def _is_rest_of_item(self, data: Json) -> bool:
        kind = as_object(data.get("item")).get("type")
        if kind in ("reasoning", None):
            raise NotResumable(Obstacle.MISMATCH, "the server began another kind of item")
        return bool(kind == "message")

    def _text_event(self, text: str) -> bytes:
        if not text:
            return b""
        return self._event(
            {"type": "response.output_text.delta", **self._place(), "delta": text, "logprobs": []}
        )

    def _close_item(self) -> bytes:
        if not self._is_item_open:
            return b""
        self._is_item_open = False
        rest = self._text_event(self._end_text())
        item, place = self._whole_item(), self._place()
        part = item["content"][0]
        events = (
            {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
            {"type": "response.content_part.done", **place, "part": part},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
        )
        return rest + b"".join(map(self._event, events))

    def _whole_item(self) -> Json:
        part: Json = {"type": "output_text", "text": "".join(self._text), "annotations": [], "logprobs": None}
        return self._item | {"status": "completed", "content": [part]}

    def _whole_response(self, data: Json) -> Json:
        response = as_object(data.get("response"))
        output = response.get("output")
        later_items = output if isinstance(output, list) else []
        if later_items and as_object(later_items[0]).get("type") == "message":
            later_items = later_items[1:]
        return response | {
            **{name: self._response[name] for name in _OF_THE_REQUEST if name in self._response},
            "output": [self._whole_item(), *later_items],
            "usage": self._whole_usage_object(as_object(response.get("usage"))),
        }

    def _whole_usage_object(self, usage: Json) -> Json:
        details = as_object(usage.get("input_tokens_details"))
        last = Usage(0, as_count(usage.get("output_tokens")) or 0, as_count(details.get("cached_tokens")))
        whole = self.whole_usage(last)
        assert whole is not None
        return usage | {
            "input_tokens": whole.prompt,
            "input_tokens_details": details | {"cached_tokens": whole.cached or 0},
            "output_tokens": whole.output,
            "total_tokens": whole.prompt + whole.output,
        }

    def _place(self) -> Json:
        return {"item_id": self._item.get("id"), "output_index": 0, "content_index": 0}

    def _event(self, data: Json) -> bytes:
        self._event_count += 1
        return named_event(data | {"sequence_number": self._event_count - 1})
