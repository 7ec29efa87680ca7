"""Reads Anthropic's Messages API, which has no word for an abort.

vLLM leaves out the stop reason of an aborted message. If the request was still queued, it reports
`end_turn` after no token at all, where a real ending counts at least the token that ends it.
"""

from llmproxy.protocol.replies.facts import Json, Kind, Output, Usage, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.tally import tally_of

_COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TEXT_MEMBERS = ("text", "thinking")


class MessagesReader(Reader):
    text_member = b"text"

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, int] = {}  # A stream gives some at its start, and others at its end.
        self._lacks_stop_reason = False
        self._is_in_text = False

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        if body.get("type") == "message" and self.usage:
            self.aborted = not body.get("stop_reason")
        if not self.usage:
            self._body_output = tally_of(body)

    def text_of(self, data: Json) -> str | None:
        delta = as_object(data.get("delta"))
        text = delta.get("text")
        is_text = data.get("type") == "content_block_delta" and delta.get("type") == "text_delta"
        return text if is_text and isinstance(text, str) else None

    def output_of(self, data: Json) -> Output | None:
        delta = as_object(data.get("delta"))
        if delta.get("type") == "thinking_delta" and isinstance(thinking := delta.get("thinking"), str):
            return Output(reasoning=thinking)
        return super().output_of(data)

    def _read_event(self, data: Json) -> Kind:
        match data.get("type"):
            case "message_start":
                message = as_object(data.get("message"))
                self._read_id(message)
                self._read_usage(message.get("usage"))
            case "content_block_start":
                block = as_object(data.get("content_block"))
                self._is_in_text = block.get("type") in _TEXT_MEMBERS
                if block.get("type") not in _TEXT_MEMBERS or any(map(block.get, _TEXT_MEMBERS)):
                    self.has_output = True
            case "content_block_delta":
                if any(value for name, value in as_object(data.get("delta")).items() if name != "type"):
                    self.has_output = True
                    self._parsed_output.add(data["delta"])
            case "content_block_stop":
                if self._is_in_text:
                    return Kind.PRELUDE  # If an abort follows, the block must stay open to be continued.
            case "message_delta":
                return self._read_stop(data)
            case "message_stop":
                self.ended = True
                self.aborted |= self._lacks_stop_reason
                self.read_end()
            case _:
                return super()._read_event(data)
        return Kind.CONTENT if self.has_output or self.finished else Kind.PRELUDE

    def _read_stop(self, data: Json) -> Kind:
        self._read_usage(data.get("usage"))
        reason = as_object(data.get("delta")).get("stop_reason")
        if not reason:
            # Another `message_delta` may still give it, so only `message_stop` makes this an abort.
            self._lacks_stop_reason = not self.finished
            return Kind.PRELUDE
        self._lacks_stop_reason = False
        no_tokens = not self.has_output and as_object(data.get("usage")).get("output_tokens") == 0
        if reason == "end_turn" and no_tokens:
            self.aborted = True
        else:
            self.finished = True
        return Kind.CONTENT

    def _read_usage(self, usage: object) -> None:
        given, counts = as_object(usage), self._counts
        for name in _COUNTS:
            if (count := as_count(given.get(name))) is not None:
                counts[name] = count
        if "input_tokens" not in counts:
            super()._read_usage(usage)
            return
        # Anthropic's `input_tokens` leaves out what was read from or written to the cache.
        cached = counts.get("cache_read_input_tokens")
        prompt = counts["input_tokens"] + (cached or 0) + counts.get("cache_creation_input_tokens", 0)
        self.usage = Usage(prompt, counts.get("output_tokens", 0), cached)
