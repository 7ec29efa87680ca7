"""Continues Anthropic's Messages API. The next server writes a chat, whose chunks become Messages events."""

from uuid import uuid4

from llmproxy.protocol.replies.completions import reasoning_in
from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json, Output, as_count, as_object
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.resume.continuation import (
    USAGE_IN_EVERY_CHUNK,
    Continuation,
    named_event,
    not_plain_text,
)
from llmproxy.protocol.resume.conversations import MessagesConversation, Original
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.server import CHAT_PATH
from llmproxy.protocol.resume.start import ConversationStarter, Starter
from llmproxy.protocol.routes import Api

_PLAIN_BLOCKS = ("text", "thinking")
_CACHE_COUNTS = {
    "cached_tokens": "cache_read_input_tokens",
    "created_cache_tokens": "cache_creation_input_tokens",
}


class MessagesContinuation(Continuation):
    api = Api.CHAT
    path = CHAT_PATH
    _changes = USAGE_IN_EVERY_CHUNK

    _index = -1  # Of the client's last block.
    _open_block = ""  # Its type, or nothing once it is closed.
    _is_signed = False  # That block ends in a signature.
    _call: object = None  # The chat's index for the last tool call.
    _arguments = ""  # That call's, so far.
    _text_after_call = ""  # It waits for the call's end, because blocks cannot interleave.
    _stop: Json | None = None  # The reason for the end, until the client has it.
    _usage: Json  # The server's latest.

    def splice(self, data: Json) -> bytes:
        self._check_model(as_object(self._first.get("message")).get("model"), data.get("model"))
        self._check_prompt_length(data)
        self._usage = as_object(data.get("usage")) or self._usage
        choices = data.get("choices")
        choice = as_object(choices[0]) if isinstance(choices, list) and choices else {}
        delta = as_object(choice.get("delta"))
        calls = delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else []
        is_last = bool(calls or choice.get("finish_reason"))
        output = self._pass(Output(str(delta.get("content") or ""), reasoning_in(delta)), is_last=is_last)
        events = self._write("thinking", output.reasoning)
        if self._open_block == "tool_use":
            self._text_after_call += output.text
        else:
            events += self._write("text", output.text)
        events += b"".join(self._write_call(as_object(call)) for call in calls)
        if choice.get("finish_reason"):
            self.is_finished = True
            self._stop = self._stop_for(choice)
        return events

    def closing(self) -> bytes:
        if not self.is_finished:
            self.is_finished = True
            self._stop, self._usage = self._stop_for({"finish_reason": "length"}), {}
        events = self._close_block()
        if self._stop:
            usage = self._whole_usage_object()
            events += named_event({"type": "message_delta", "delta": self._stop, "usage": usage})
        return events + named_event({"type": "message_stop"})

    def _new_starter(self, original: Original, reader: Reader) -> Starter:
        conversation = MessagesConversation(original, reader.usage.prompt if reader.usage else 0)
        return ConversationStarter(conversation, self._terms.model)

    def _read_delivered(self, events: list[Json]) -> None:
        self._usage = {}
        for data in events:
            match data.get("type"):
                case "content_block_start":
                    block = as_object(data.get("content_block"))
                    self._open(block)
                    self._is_reasoning = self._open_block == "thinking"
                    # The transcript has only the text of deltas.
                    self._is_plain &= not any(map(block.get, _PLAIN_BLOCKS))
                case "content_block_stop":
                    self._open_block = ""
                case "content_block_delta":
                    # vLLM also signs reasoning that it aborts, so this does not show that it has ended.
                    self._is_signed = True
                case "message_start" | "message_delta":
                    pass
                case _:
                    raise not_plain_text()

    def _write(self, kind: str, text: str) -> bytes:
        if not text:
            return b""
        events = b"" if self._open_block == kind else self._begin({"type": kind, kind: ""})
        self._is_signed = False
        return events + self._delta({"type": f"{kind}_delta", kind: text})

    def _write_call(self, call: Json) -> bytes:
        function, events = as_object(call.get("function")), b""
        if self._open_block != "tool_use" or call.get("index") != self._call:
            if not (call.get("id") and function.get("name")):
                raise NotResumable(Obstacle.TOOL_CALL, "the server wrote a part of a call that is not open")
            self._call, self._arguments = call.get("index"), ""
            events = self._begin(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": {}}
            )
        if arguments := str(function.get("arguments") or ""):
            self._grow(len(arguments))
            self._arguments += arguments
            events += self._delta({"type": "input_json_delta", "partial_json": arguments})
        return events

    def _begin(self, block: Json) -> bytes:
        events = self._close_block()
        self._open(block)
        start = {"type": "content_block_start", "content_block": block, "index": self._index}
        return events + named_event(start)

    def _open(self, block: Json) -> None:
        self._index += 1
        self._open_block = str(block.get("type"))
        self._is_signed = False
        self._has_tool_call |= self._open_block not in _PLAIN_BLOCKS

    def _close_block(self) -> bytes:
        if not self._open_block:
            return b""
        events = b""
        if self._open_block == "thinking" and not self._is_signed:
            events = self._delta({"type": "signature_delta", "signature": uuid4().hex})  # So is vLLM's made.
        events += named_event({"type": "content_block_stop", "index": self._index})
        self._open_block = ""
        waiting, self._text_after_call = self._text_after_call, ""
        return events + self._write("text", waiting) + self._close_block()

    def _delta(self, delta: Json) -> bytes:
        return named_event({"type": "content_block_delta", "delta": delta, "index": self._index})

    def _stop_for(self, choice: Json) -> Json:
        """These are vLLM's rules. A call that a stop string has cut short must not be run."""
        matched = choice.get("stop_reason")
        if choice["finish_reason"] == "length":
            reason = "max_tokens"
        elif isinstance(matched, str) and parse_object(self._arguments.encode()) is None:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        else:
            reason = "tool_use" if self._has_tool_call else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _whole_usage_object(self) -> Json:
        """Anthropic's `input_tokens` leaves out what was read from or written to the cache."""
        details = as_object(self._usage.get("prompt_tokens_details"))
        details = self._whole_prompt_details(details, "created_cache_tokens")
        cached = {ours: as_count(details.get(theirs)) for theirs, ours in _CACHE_COUNTS.items()}
        counts = {name: count for name, count in cached.items() if count is not None}
        output = self._start.output + (as_count(self._usage.get("completion_tokens")) or 0)
        return {"input_tokens": self._start.prompt - sum(counts.values()), "output_tokens": output, **counts}
