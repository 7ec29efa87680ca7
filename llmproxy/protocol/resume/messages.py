"""Continues Anthropic's Messages API. The next server's first block goes on in the block that is open."""

from llmproxy.protocol.replies.facts import Json, Output, as_count, as_object
from llmproxy.protocol.resume.continuation import (
    Continuation,
    Server,
    chat_probe,
    named_event,
    not_plain_text,
    tool_call_begun,
)
from llmproxy.protocol.resume.messages_as_chat import as_chat
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_PLAIN_BLOCKS = ("text", "thinking")
_CACHE_COUNTS = ("cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesContinuation(Continuation):
    _index = -1  # Of the client's last block.
    _open_block = ""  # Its type, or nothing once it is closed.
    _is_signed = False  # That block's signature has been delivered.
    _has_tool_call = False
    _is_verified = False
    _has_new_block = False

    def splice(self, data: Json) -> bytes:
        kind = data.get("type")
        if kind == "message_start":
            self._verify(as_object(data.get("message")))
            return b""
        if not self._is_verified:
            raise NotResumable(Obstacle.MISMATCH, "the server's stream has no `message_start`")
        match kind:
            case "content_block_start":
                return self._start_block(data)
            case "content_block_delta":
                return self._splice_delta(data)
            case "content_block_stop":
                return self._close_block() if self._open_block not in _PLAIN_BLOCKS else b""
            case "message_delta" if as_object(data.get("delta")).get("stop_reason"):
                self.is_finished = True
                usage = self._whole_usage_object(as_object(data.get("usage")))
                return self._close_block() + named_event(data | {"usage": usage})
            case "message_delta":
                return b""
        return named_event(data)

    def closing(self) -> bytes:
        events = self._close_block()
        if not self.is_finished:
            delta = {"stop_reason": "max_tokens", "stop_sequence": None}
            events += named_event(
                {"type": "message_delta", "delta": delta, "usage": self._whole_usage_object({})}
            )
        return events + named_event({"type": "message_stop"})

    def _read_delivered(self, events: list[Json]) -> None:
        for data in events:
            match data.get("type"):
                case "content_block_start":
                    self._open(as_object(data.get("content_block")))
                case "content_block_stop":
                    self._open_block = ""
                case "content_block_delta":
                    self._is_signed = True
                case "message_start" | "message_delta":
                    pass
                case _:
                    raise not_plain_text()
        self._check_open_block()

    def _check_open_block(self) -> None:
        if self.is_finished:
            return
        if self._has_tool_call:
            raise tool_call_begun()
        if self._is_signed or not self._open_block:
            raise not_plain_text()

    async def _ask_for(self, prefix: str, server: Server) -> Json:
        self._check_open_block()
        self._is_verified = self._has_new_block = False
        prompt, first = await self._probe_chat(await self._original.apply(_probe), server)
        if not self._first_usage or len(prompt) != self._first_usage.prompt:
            raise NotResumable(Obstacle.MISMATCH, "the server makes another prompt of the request as a chat")
        return await self._by_ids(prompt, first, prefix, server)

    def _verify(self, message: Json) -> None:
        self._check_model(as_object(self._first.get("message")).get("model"), message.get("model"))
        usage = as_object(message.get("usage"))
        self._check_prompt_tokens(
            sum(as_count(usage.get(name)) or 0 for name in ("input_tokens", *_CACHE_COUNTS))
        )
        self._is_verified = True

    def _start_block(self, data: Json) -> bytes:
        block = as_object(data.get("content_block"))
        is_first, self._has_new_block = not self._has_new_block, True
        if is_first and block.get("type") in _PLAIN_BLOCKS:
            if block["type"] != self._open_block or block.get(self._open_block):
                raise NotResumable(Obstacle.REASONING, "the server began another kind of block")
            return b""
        events = self._close_block()
        self._open(block)
        return events + named_event(data | {"index": self._index})

    def _splice_delta(self, data: Json) -> bytes:
        delta = as_object(data.get("delta"))
        if delta.get("type") == "text_delta":
            return self._text_event(self._pass(Output(str(delta.get("text") or ""))).text)
        if delta.get("type") == "thinking_delta":
            self._pass(Output(reasoning=str(delta.get("thinking") or "")))
        else:
            self._is_signed = True
        return named_event(data | {"index": self._index})

    def _open(self, block: Json) -> None:
        self._index += 1
        self._open_block = str(block.get("type"))
        self._is_signed = False
        self._is_reasoning = self._open_block == "thinking"
        self._has_tool_call |= self._open_block not in _PLAIN_BLOCKS
        if any(map(block.get, _PLAIN_BLOCKS)):
            raise not_plain_text()  # The transcript has only the text of deltas.

    def _close_block(self) -> bytes:
        if not self._open_block:
            return b""
        rest = self._text_event(self._end_text()) if self._open_block == "text" else b""
        self._open_block = ""
        return rest + named_event({"type": "content_block_stop", "index": self._index})

    def _text_event(self, text: str) -> bytes:
        delta = {"type": "text_delta", "text": text}
        return (
            named_event({"type": "content_block_delta", "delta": delta, "index": self._index})
            if text
            else b""
        )

    def _whole_usage_object(self, usage: Json) -> Json:
        """Anthropic's `input_tokens` leaves out what was read from or written to the cache."""
        whole, uncached = dict(usage), self._prompt_tokens
        for name in _CACHE_COUNTS:
            if count := as_count(usage.get(name)):
                whole[name] = min(count, uncached)
                uncached -= whole[name]
        output = self._generated + (as_count(usage.get("output_tokens")) or 0)
        return whole | {"input_tokens": uncached, "output_tokens": output}


def _probe(body: bytes) -> bytes:
    return chat_probe(as_chat(body))
