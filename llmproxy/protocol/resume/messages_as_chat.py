"""Words a Messages request as the chat request that vLLM makes of it."""

import json
from typing import NamedTuple

import orjson

from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_BILLING_HEADER = "x-anthropic-billing-header"
_COPIED = (
    *("model", "stream", "max_tokens", "min_tokens", "temperature", "top_p", "top_k"),
    *("cache_salt", "chat_template_kwargs", "vllm_xargs", "watermarking"),
)


class Wording(NamedTuple):
    """The choices that vLLM makes by its chat template, and does not show."""

    merges_system: bool  # System messages from within the conversation move to its front.
    effort: str  # The reasoning effort that stands for no thinking, if the request asks for none.


def wordings_of(body: bytes) -> list[list[Wording]]:
    """Lists the wordings that vLLM may have used. It turns to a group only if the one before fails."""
    fields = orjson.loads(body)
    has_system = any(as_object(each).get("role") == "system" for each in fields.get("messages") or ())
    is_off = as_object(fields.get("thinking")).get("type") in ("disabled", "between_tools")
    efforts = ("none", "low") if is_off else ("",)
    layouts = (False, True) if has_system else (False,)
    return [[Wording(merges, effort) for effort in efforts] for merges in layouts]


def as_chat(body: bytes, wording: Wording) -> bytes:
    try:
        return orjson.dumps(_request(orjson.loads(body), wording))
    except (AttributeError, LookupError, TypeError):
        raise NotResumable(Obstacle.PARAMETER, "the request has a shape that chat does not have") from None


def _request(fields: Json, wording: Wording) -> Json:
    thinking, choice = fields.get("thinking") or {}, fields.get("tool_choice") or {}
    chat = {name: fields.get(name) for name in _COPIED} | {
        "messages": _messages(fields, wording.merges_system),
        "stop": fields.get("stop_sequences"),
        "reasoning_effort": wording.effort or (fields.get("output_config") or {}).get("effort"),
        "thinking_token_budget": thinking.get("budget_tokens") if thinking.get("type") == "enabled" else None,
    }
    if fields.get("tools"):
        chat["tools"] = [_tool(tool) for tool in fields["tools"]]
        chat["tool_choice"] = choice.get("type", "auto")
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return {name: value for name, value in chat.items() if value is not None}


def _messages(fields: Json, merges_system: bool) -> list[Json]:
    top = fields.get("system") or ""
    front = top if isinstance(top, str) else _system_text(top)
    messages = []
    for message in fields["messages"]:
        if message["role"] != "system":
            messages += _turn(message)
        elif merges_system:
            front += _system_text(message["content"])
        else:
            messages += _system(_system_text(message["content"]))
    return _system(front) + messages


def _system_text(content: str | list[Json]) -> str:
    texts = [content] if isinstance(content, str) else _texts(content)
    return "".join(each for each in texts if not each.startswith(_BILLING_HEADER))


def _system(text: str) -> list[Json]:
    return [{"role": "system", "content": text}] if text else []


def _turn(message: Json) -> list[Json]:
    """The results of tools become messages of their own, ahead of the one that carried them."""
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    turn: Json = {"role": role}
    if texts := [text for text in _texts(blocks) if text]:
        turn["content"] = texts[0] if len(texts) == 1 else [{"type": "text", "text": text} for text in texts]
    if thoughts := [block["thinking"] for block in _of_type(blocks, "thinking")]:
        turn["reasoning"] = "".join(thoughts)
    if calls := [_tool_call(block) for block in _of_type(blocks, "tool_use")]:
        turn["tool_calls"] = calls
    results = [_tool_result(block) for block in _of_type(blocks, "tool_result")]
    return results if role == "user" and not texts else [*results, turn]


def _tool(tool: Json) -> Json:
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool["input_schema"] | {"type": tool["input_schema"].get("type", "object")},
        "strict": tool.get("strict"),
        "defer_loading": tool.get("defer_loading"),
    }
    return {"type": "function", "function": function}


def _tool_call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
    return {"id": block["id"], "type": "function", "function": function}


def _tool_result(block: Json) -> Json:
    content = block.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(_texts(content))
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}


def _texts(blocks: list[Json]) -> list[str]:
    return [block["text"] for block in _of_type(blocks, "text")]


def _of_type(blocks: list[Json], kind: str) -> list[Json]:
    return [block for block in blocks if block.get("type") == kind]
