"""Finds the members of a request, besides its content, that change the prompt that vLLM renders.

Where a template puts an option is unknown, so requests whose options differ are taken to share nothing.
Each API's spelling is reduced to one, and a default gives the same result as an absent member.
"""

from typing import Any

from llmproxy.protocol.prompt_shapes import an_object
from llmproxy.protocol.routes import Api

# Every member that this module reads. Most requests have none, and one test of the set tells.
_MEMBERS = frozenset(
    {
        "add_special_tokens",
        "chat_template",
        "chat_template_kwargs",
        "documents",
        "kv_transfer_params",
        "media_io_kwargs",
        "mm_processor_kwargs",
        "output_config",
        "parallel_tool_calls",
        "reasoning",
        "reasoning_effort",
        "response_format",
        "suffix",
        "thinking",
        "tool_choice",
        "truncate_prompt_tokens",
    }
)
# vLLM passes no argument to the template that has one of these values.
_UNSET = (None, "auto")
# These arguments change only what follows the last message.
_ENDING_ARGUMENTS = ("add_generation_prompt", "continue_final_message")


def read_options(body: dict[str, Any], api: Api) -> dict[str, Any]:
    """The result is empty for a request that the engine renders in its default way."""
    if _MEMBERS.isdisjoint(body):
        return {}
    if api is Api.COMPLETIONS:
        options = _tokenizer_options(body, adds_special_tokens=True)
        if body.get("suffix") is not None:
            # A fill-in-the-middle prompt opens with a marker token. The suffix itself comes last.
            options["suffix"] = True
        return options
    options = _template_arguments(body, api)
    if api is Api.CHAT:
        options |= _tokenizer_options(body, adds_special_tokens=False)
    if api is not Api.MESSAGES and (media := _present(body, "media_io_kwargs", "mm_processor_kwargs")):
        options["media"] = media
    if body.get("tools"):
        options |= _tool_options(body)
    if reply_format := _reply_format(body, api):
        options["response_format"] = reply_format
    if ids := _member(body.get("kv_transfer_params"), "prompt_token_ids"):
        options["prompt_token_ids"] = ids  # A server that takes them ignores the messages.
    return options


def _tool_options(body: dict[str, Any]) -> dict[str, Any]:
    """Some renderers write these into the prompt, or leave out the tools that may not be called."""
    options: dict[str, Any] = {}
    choice = body.get("tool_choice")
    if (kind := _member(choice, "type") or choice) not in _UNSET:
        options["tool_choice"] = "none" if kind == "none" else choice
    if body.get("parallel_tool_calls") is False or _member(choice, "disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    return options


def _reply_format(body: dict[str, Any], api: Api) -> object:
    """Some renderers write it into the prompt. On Responses none is given it."""
    if api is Api.MESSAGES:
        return _member(body.get("output_config"), "format")
    given = body.get("response_format")
    return given if api is Api.CHAT and _member(given, "type") != "text" else None


def _template_arguments(body: dict[str, Any], api: Api) -> dict[str, Any]:
    arguments = {
        name: value
        for name, value in an_object(body.get("chat_template_kwargs") or {}).items()
        if value not in _UNSET and name not in _ENDING_ARGUMENTS
    }
    if effort := _reasoning_effort(body, api):
        arguments["reasoning_effort"] = effort
        arguments.setdefault("enable_thinking", effort != "none")
    if api is Api.CHAT:
        arguments |= _present(body, "chat_template", "documents")
    return arguments


def _reasoning_effort(body: dict[str, Any], api: Api) -> object:
    if api is Api.CHAT:
        return body.get("reasoning_effort")
    if api is Api.RESPONSES:
        return _member(body.get("reasoning"), "effort")
    # A thinking budget only limits sampling, so no other type of `thinking` reaches the template.
    if _member(body.get("thinking"), "type") in ("disabled", "between_tools"):
        return "none"
    return _member(body.get("output_config"), "effort")


def _tokenizer_options(body: dict[str, Any], adds_special_tokens: bool) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if body.get("add_special_tokens") not in (None, adds_special_tokens):
        options["add_special_tokens"] = not adds_special_tokens
    # A limit of -1 stands for the model's context length, which leaves nearly every prompt whole.
    if (limit := body.get("truncate_prompt_tokens")) not in (None, -1):
        options["truncation"] = (limit, body.get("truncation_side"))
    return options


def _present(body: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: body[name] for name in names if body.get(name)}


def _member(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None
