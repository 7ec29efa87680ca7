"""Words a Messages request as the chat request that vLLM makes of it, since only chat returns token ids.

A server's version or template may make another prompt of it, so the caller checks the prompt's length.
"""

import json

import orjson

from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle

_BILLING_HEADER = "x-anthropic-billing-header"
_COPIED = ("model", "cache_salt", "chat_template_kwargs")


def as_chat(body: bytes) -> bytes:
    try:
        return orjson.dumps(_request(orjson.loads(body)))
    except (AttributeError, LookupError, TypeError):
        raise NotResumable(Obstacle.PARAMETER, "the request has a shape that chat does not have") from None


def _request(fields: Json) -> Json:
    chat = {name: fields[name] for name in _COPIED if name in fields}
    chat["messages"] = _system(fields.get("system") or "")
    for message in fields["messages"]:
        chat["messages"] += _system(message["content"]) if message["role"] == "system" else _turn(message)
    if fields.get("tools") is not None:
        chat["tools"] = [_tool(tool) for tool in fields["tools"]]
        chat["tool_choice"] = (fields.get("tool_choice") or {}).get("type", "auto")
    if (fields.get("thinking") or {}).get("type") == "disabled":
        chat["reasoning_effort"] = "none"
    elif effort := (fields.get("output_config") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    return chat


def _system(content: str | list[Json]) -> list[Json]:
    texts = [content] if isinstance(content, str) else _texts(content)
    text = "".join(each for each in texts if not each.startswith(_BILLING_HEADER))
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
