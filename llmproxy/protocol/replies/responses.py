"""Reads OpenAI's Responses API.

vLLM reports an aborted response as completed, except for gpt-oss. One that was still queued gives itself
away by having no output tokens. For the others, see `last_token.py`.
"""

from llmproxy.protocol.replies.facts import Json, Kind, Output, as_object, read_error
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.tally import tally_of

_OPENING = ("response.created", "response.queued", "response.in_progress")
CLOSING = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
# These only open and close the containers that output goes into.
_STRUCTURE = (
    "response.output_item.added",
    "response.output_item.done",
    "response.content_part.added",
    "response.content_part.done",
    "response.reasoning_part.added",
)


class ResponsesReader(Reader):
    text_member = b"delta"
    doubts_completion = False  # Whoever sets this holds the closing event back, and checks it.

    def read_body(self, body: Json) -> None:
        self._read_response(body)
        if not self.usage:
            self._body_output = tally_of(body.get("output"))

    def read_end(self) -> None:
        """An aborted response has a closing event like any other, so its absence says nothing."""

    def text_of(self, data: Json) -> str | None:
        text = data.get("delta")
        return text if data.get("type") == "response.output_text.delta" and isinstance(text, str) else None

    def output_of(self, data: Json) -> Output | None:
        if data.get("type") == "response.reasoning_text.delta" and isinstance(text := data.get("delta"), str):
            return Output(reasoning=text)
        return super().output_of(data)

    def _read_event(self, data: Json) -> Kind:
        name, response = data.get("type"), as_object(data.get("response"))
        if name == "keepalive":
            return Kind.KEEP_ALIVE
        if name in _OPENING:
            self._read_response(response)
            # A background response runs on without its client, which needs the id to return or to cancel.
            if response.get("background") is True:
                return Kind.CONTENT
        elif name in CLOSING:
            self._read_response(response)
            self.finished, self.ended = not self.aborted, True
            if self.doubts_completion:
                return Kind.FAILURE
        elif name not in _STRUCTURE and data.get("delta") != "" and data.get("text") != "":
            if "delta" in data:
                self._parsed_output.add(data["delta"])
            super()._read_event(data)
        if isinstance(name, str) and name.endswith(".done") and not self.finished:
            return Kind.PRELUDE  # If an abort follows, the item must stay open, and no agent may act on it.
        return Kind.CONTENT if self.has_output or self.finished else Kind.PRELUDE

    def _read_response(self, response: Json) -> None:
        status = response.get("status")
        self._read_id(response)
        self._read_usage(response.get("usage"))
        self.runs_in_background = response.get("background") is True and status in ("queued", "in_progress")
        if response.get("error") or status == "failed":
            self.error = read_error(response.get("error"))
        elif status in ("completed", "cancelled") and not response.get("background"):
            has_no_tokens = as_object(response.get("usage")).get("output_tokens") == 0
            self.aborted |= status == "cancelled" or (has_no_tokens and not self.has_output)
