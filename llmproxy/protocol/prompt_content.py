"""Reduces a conversation to the bytes that stand for it in the engine's prompt, one string a message.

What vLLM drops before it renders the chat template is dropped here too. A shape that no API allows
raises `OddShape`.
"""

from typing import Any

from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from llmproxy.protocol.prompt_blocks import MAX_BLOCKS, MAX_HASHED_BYTES
from llmproxy.protocol.prompt_shapes import OddShape, a_list, a_text, an_object, encode_json

# An image or a clip costs the engine about a thousand tokens, whatever the length of its base64.
MEDIA_SIZE = 4096
# Further ones lie past the last block. They are left out, or `[{},{},...]` would fill the memory.
_MAX_MEDIA = MAX_HASHED_BYTES // MEDIA_SIZE

# A message's bytes begin with its role between two zero bytes.
USER_START = b"\0user\0"
SYSTEM_STARTS = (b"\0system\0", b"\0developer\0")
_SYSTEM_ROLES = ("system", "developer")
# Claude Code opens its system prompt with this header, whose value changes with each request.
_BILLING_HEADER = "x-anthropic-billing-header"
_DROPPED = object()  # Stands for the content of a message that the engine leaves out.

_TEXT_PARTS = frozenset({"text", "input_text", "output_text"})
_STRUCTURED_PARTS = frozenset({"tool_use", "tool_reference", "thinking", "reasoning_text", "refusal"})
_TOOL_CHANGES = frozenset({"tool_addition", "tool_removal"})
# Besides role and content, vLLM passes on only these fields of a message or of a Responses item.
_MESSAGE_FIELDS = frozenset(
    {"name", "reasoning", "reasoning_content", "task", "thinking", "tool_call_id", "tool_calls", "tools"}
    | {"arguments", "call_id", "input", "namespace", "summary"}
)
# Clients add and move these fields of a part or a tool between turns, and no chat template reads them.
_BOOKKEEPING = frozenset(
    {"role", "content", "type", "cache_control", "id", "status", "annotations", "signature"}
)


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def encode_tool(tool: object) -> bytes:
    """Templates write a tool's schema with its keys in the client's order."""
    return encode_json(_without_bookkeeping(an_object(tool)), sort_keys=False)


class Conversation:
    """The messages of a Chat Completions request. vLLM converts the other two APIs to that form."""

    plain = True  # Whether the messages are all of the conversation, and all text.
    has_history = False  # Whether earlier turns come from elsewhere than the request's messages.
    _media_count = 0
    # A template may refuse a system message within a conversation, and then vLLM moves it to the front. It
    # does so on Messages, and on the other APIs if there is a developer message.
    _may_be_reordered = False

    def __init__(self, body: dict[str, Any], media_seed: int) -> None:
        self.messages: list[bytes] = []
        # These blocks and items edit the list of tools, wherever in the conversation they stand.
        self.tool_changes: list[dict[str, Any]] = []
        self._system_places: list[int] = []
        self._media_seed = media_seed
        self._read(body)

    def content(self) -> list[bytes]:
        """Gives the messages, with a digest of those that may be moved in the place that they would take."""
        messages = self.messages
        if not self._may_be_reordered:
            return messages
        moved = [messages[place] for count, place in enumerate(self._system_places) if place != count]
        if not moved:
            return messages
        front = len(self._system_places) - len(moved)
        digest = SYSTEM_STARTS[0] + xxh3_64_digest(b"".join(moved))
        return [*messages[:front], digest, *messages[front:]]

    def _read(self, body: dict[str, Any]) -> None:
        self._add_messages(a_list(body.get("messages")))

    def _add_messages(self, messages: list[Any]) -> None:
        if len(messages) > MAX_BLOCKS:
            messages = messages[:MAX_BLOCKS]
            self.plain = False
        encoded = self.messages
        for message in messages:
            if type(message) is not dict:
                raise OddShape
            role = message.get("role")
            content = message.get("content")
            if role in _SYSTEM_ROLES:
                if role == "developer":
                    self._may_be_reordered = True
                elif (content := self._system_content(content)) is _DROPPED:
                    continue
                self._system_places.append(len(encoded))
            if type(content) is not str:
                content = self._text_of(content) + _fields_of(message)
            elif len(message) != 2:
                content += _fields_of(message)
            text = f"\0{role}\0{content}"
            try:
                encoded.append(text.encode())  # Without arguments the call is quicker.
            except UnicodeEncodeError:
                encoded.append(encode_text(text))

    def _system_content(self, content: Any) -> Any:
        """Each text that starts with the billing header loses its first line."""
        if isinstance(content, list):
            return [_without_billing_line(_billed_text(part) or part) for part in content]
        return _without_billing_line(content)

    def _text_of(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        pieces = []
        for part in [content] if isinstance(content, dict) else a_list(content or []):
            if isinstance(part, str):
                pieces.append(part)
            elif (kind := a_text(an_object(part).get("type", ""))) in _TEXT_PARTS:
                pieces.append(a_text(part.get("text")))
            elif kind == "tool_result":
                pieces.append(self._text_of(part.get("content")))
            elif kind in _STRUCTURED_PARTS:
                pieces.append(_json_text(_without_bookkeeping(part)))
            elif kind in _TOOL_CHANGES:
                self.tool_changes.append({kind: an_object(part.get("tool"))})
                pieces.append(_json_text(part["tool"]))
            elif kind != "redacted_thinking":
                pieces.append(self._placeholder_for(part))
        return "".join(pieces)

    def _placeholder_for(self, media: dict[str, Any]) -> str:
        self.plain = False
        self._media_count += 1
        if self._media_count > _MAX_MEDIA:
            return ""
        # The engine knows media by the client's `uuid`, if there is one, so later turns may omit the data.
        identity = {"uuid": media["uuid"]} if media.get("uuid") else _without_bookkeeping(media)
        digest = xxh3_64_hexdigest(encode_json(identity), self._media_seed)
        return digest * (MEDIA_SIZE // len(digest))


class MessagesConversation(Conversation):
    _may_be_reordered = True

    def _read(self, body: dict[str, Any]) -> None:
        if system := body.get("system"):
            # vLLM treats a top-level string as Chat Completions does, and so keeps its other lines.
            self._add_messages([{"role": "system", "content": _without_billing_line(system)}])
        self._add_messages(a_list(body.get("messages")))

    def _system_content(self, content: Any) -> Any:
        """A text that starts with the billing header is dropped whole, and so is a message left empty."""
        if isinstance(content, list):
            return [part for part in content if not _billed_text(part)] or _DROPPED
        return content if content and not _billed_text(content) else _DROPPED


class ResponsesConversation(Conversation):
    def _read(self, body: dict[str, Any]) -> None:
        if instructions := body.get("instructions"):
            self._add_messages([{"role": "system", "content": instructions}])
        if history := body.get("previous_response_id") or body.get("previous_input_messages"):
            # The engine puts the earlier turns here, so the same input after other turns is no match.
            self.messages.append(encode_json(history))
            self.has_history = True
            self.plain = False
        given = body.get("input")
        items = [{"role": "user", "content": given}] if isinstance(given, str) else a_list(given)
        self.tool_changes += [item for item in items if an_object(item).get("type") == "additional_tools"]
        # A tool's output can hold images, so it is read as content.
        self._add_messages([{"content": item["output"]} if "output" in item else item for item in items])


def _billed_text(part: object) -> str:
    """Gives a part's text if it starts with the billing header, and otherwise an empty string."""
    text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
    return text if isinstance(text, str) and text.startswith(_BILLING_HEADER) else ""


def _without_billing_line(content: Any) -> Any:
    if isinstance(content, str) and content.startswith(_BILLING_HEADER):
        return content.partition("\n")[2]
    return content


def _fields_of(message: dict[str, Any]) -> str:
    if _MESSAGE_FIELDS.isdisjoint(message):
        return ""
    fields = {name: value for name, value in message.items() if name in _MESSAGE_FIELDS and value}
    if reasoning := fields.pop("reasoning_content", None):  # This is the older name of `reasoning`.
        fields.setdefault("reasoning", reasoning)
    return _json_text(fields)


def _without_bookkeeping(item: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in item.items() if value and name not in _BOOKKEEPING}


def _json_text(fields: dict[str, Any]) -> str:
    return encode_json(fields).decode() if fields else ""
