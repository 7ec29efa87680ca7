"""Continues OpenAI's Responses API. The next server's first item goes on in the item that is open.

The events that close a message or reasoning repeat its whole text, so they are written here.
"""

from dataclasses import dataclass, field

from llmproxy.protocol.replies.facts import Json, Output, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.resume.continuation import Continuation, named_event, not_plain_text
from llmproxy.protocol.resume.conversations import Original, ResponsesConversation
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.start import ConversationStarter, Starter
from llmproxy.protocol.routes import Api

_OPENING = ("response.created", "response.queued", "response.in_progress")
_CLOSING = ("response.completed", "response.incomplete")
_ITEM_ADDED, _ITEM_DONE = "response.output_item.added", "response.output_item.done"
_PART_ADDED = ("response.content_part.added", "response.reasoning_part.added")
_PART_DONE = ("response.content_part.done", "response.reasoning_part.done")
_TEXT_DONE = ("response.output_text.done", "response.reasoning_text.done")
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}  # By the type of their item.
# The closing event has these as the first one gave them. The client did not ask for the messages.
_OF_THE_REQUEST = (
    *("id", "created_at", "max_output_tokens", "store", "truncation", "kv_transfer_params"),
    *("input_messages", "output_messages"),
)


@dataclass
class _Item:
    """A message or reasoning that is open in the client's stream."""

    fields: Json
    part_event: str = ""  # The type of the event that opened its part, once the client has had that.
    text: list[str] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return str(self.fields["type"])


class ResponsesContinuation(Continuation):
    api = Api.RESPONSES

    _done: list[Json]  # The client's finished items.
    _item: _Item | None = None
    # The server's item is held back until it has output for the client, which may go on in the open item.
    _theirs: _Item | None = None

    def expect_stream(self) -> None:
        super().expect_stream()
        self._theirs = None

    def splice(self, data: Json) -> bytes:
        kind, item = data.get("type"), as_object(data.get("item"))
        if kind in _OPENING:
            self._check_model(self._response.get("model"), as_object(data.get("response")).get("model"))
            return b""
        if kind in _CLOSING:
            events = self._end_output("incomplete" if kind == "response.incomplete" else "completed")
            self.is_finished = True
            return events + self._event(data | {"response": self._whole_response(data)})
        if kind == _ITEM_ADDED:
            self._theirs = _Item(item) if item.get("type") in _PARTS else None
        if self._theirs:
            return self._splice_plain(data, self._theirs)
        events = self._end_output()
        self._has_tool_call = True
        if "output_index" in data:
            data = data | {"output_index": len(self._done)}
        if kind == _ITEM_DONE:
            self._grow(len(str(item)))
            self._done.append(item)
        return events + self._event(data)

    def closing(self) -> bytes:
        if self.is_finished:
            return b""
        response = self._response | {
            "status": "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"},
            "usage": {"input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0}},
        }
        kind = "response.incomplete" if self._traits.says_incomplete else "response.completed"
        return self.splice({"type": kind, "response": response})

    @property
    def _response(self) -> Json:
        return as_object(self._first.get("response"))

    def _new_starter(self, original: Original, reader: Reader) -> Starter:
        return ConversationStarter(ResponsesConversation(original), self._terms.model)

    def _read_delivered(self, events: list[Json]) -> None:
        self._done = []
        for data in events:
            kind, item = data.get("type"), as_object(data.get("item"))
            if kind == _ITEM_ADDED and item.get("type") not in _PARTS:
                self._has_tool_call = True
                return
            if kind == _ITEM_ADDED and not self._item:
                self._item = _Item(item)
            elif kind == _ITEM_DONE:
                self._done.append(item)
                self._item = None
            elif kind in _PART_ADDED and self._item and not self._item.part_event:
                self._item.part_event = str(kind)
            elif kind not in (*_OPENING, *_CLOSING, *_TEXT_DONE, *_PART_DONE):
                raise not_plain_text()
        if not self._response:
            raise not_plain_text()
        self._is_reasoning = False
        if cut := self._item:
            if any(each.get("type") == cut.kind for each in self._done):
                raise not_plain_text()  # The transcript does not show where that item's text begins.
            cut.text += self._reasoning if cut.kind == "reasoning" else self._text
            self._is_reasoning = cut.kind == "reasoning"

    def _splice_plain(self, data: Json, theirs: _Item) -> bytes:
        kind = data.get("type")
        if kind in _PART_ADDED:
            theirs.part_event = str(kind)
        elif kind == f"response.{_PARTS[theirs.kind]}.delta":
            delta = str(data.get("delta") or "")
            return self._write(self._pass(Output(delta) if theirs.kind == "message" else Output("", delta)))
        elif kind not in (_ITEM_ADDED, _ITEM_DONE, *_TEXT_DONE, *_PART_DONE):
            raise NotResumable(Obstacle.NOT_PLAIN_TEXT, "the continuation has more in a message than text")
        return b""

    def _write(self, output: Output) -> bytes:
        events = b""
        for kind, text in (("reasoning", output.reasoning), ("message", output.text)):
            if text:
                events += self._open(kind)
                assert self._item is not None
                self._item.text.append(text)
                events += self._text_event(self._item, "delta", delta=text)
        return events

    def _open(self, kind: str) -> bytes:
        """Gives the events after which the client's open item takes text of this kind."""
        events, item, theirs = b"", self._item, self._theirs
        if not item or item.kind != kind:
            events = self._close_item("completed")
            if not theirs or theirs.kind != kind:
                raise NotResumable(Obstacle.MISMATCH, "the server began another kind of item")
            item = self._item = _Item(theirs.fields)
            events += self._event({"type": _ITEM_ADDED, "output_index": len(self._done), "item": item.fields})
        if not item.part_event:
            item.part_event = theirs.part_event if theirs and theirs.part_event else _PART_ADDED[0]
            part: Json = _part(item, "") | ({"logprobs": []} if kind == "message" else {})
            events += self._event({"type": item.part_event, **self._place(item), "part": part})
        return events

    def _end_output(self, status: str = "completed") -> bytes:
        return self._write(self._pass(Output(), is_last=True)) + self._close_item(status)

    def _close_item(self, status: str) -> bytes:
        if not (item := self._item):
            return b""
        events = b"" if item.part_event else self._open(item.kind)
        text = "".join(item.text)
        part = _part(item, text)
        whole = item.fields | {"status": status, "content": [part]}
        events += self._text_event(item, "done", text=text)
        kind = item.part_event.replace(".added", ".done")
        events += self._event({"type": kind, **self._place(item), "part": part})
        events += self._event({"type": _ITEM_DONE, "output_index": len(self._done), "item": whole})
        self._done.append(whole)
        self._item = None
        return events

    def _text_event(self, item: _Item, step: str, **members: object) -> bytes:
        if item.kind == "message":
            members["logprobs"] = []
        return self._event({"type": f"response.{_PARTS[item.kind]}.{step}", **self._place(item), **members})

    def _whole_response(self, data: Json) -> Json:
        response = as_object(data.get("response"))
        return response | {
            **{name: self._response.get(name) for name in _OF_THE_REQUEST if name in response},
            "output": self._done,
            "usage": self._whole_usage_object(as_object(response.get("usage"))),
        }

    def _whole_usage_object(self, usage: Json) -> Json:
        prompt = self._start.prompt
        output = self._start.output + (as_count(usage.get("output_tokens")) or 0)
        details = as_object(usage.get("input_tokens_details"))
        return usage | {
            "input_tokens": prompt,
            "input_tokens_details": self._whole_prompt_details(details, "cache_write_tokens"),
            "output_tokens": output,
            "output_tokens_details": self._whole_output_details(
                as_object(usage.get("output_tokens_details"))
            ),
            "total_tokens": prompt + output,
        }

    def _place(self, item: _Item) -> Json:
        return {"item_id": item.fields.get("id"), "output_index": len(self._done), "content_index": 0}

    def _event(self, data: Json) -> bytes:
        self._event_count += 1
        return named_event(data | {"sequence_number": self._event_count - 1})


def _part(item: _Item, text: str) -> Json:
    part = {"type": _PARTS[item.kind], "text": text}
    return {**part, "annotations": [], "logprobs": None} if item.kind == "message" else part
