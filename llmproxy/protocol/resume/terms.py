"""Reads from a request whether its reply can be continued, and what a continuation must honour."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from llmproxy.protocol.replies.document import parse_object
from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.protocol.resume.server import PENALTIES
from llmproxy.protocol.routes import Api

_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_COMPLETIONS_DEFAULT_LIMIT = 16
_MAX_STOP_LENGTH = 2048  # Of all stop strings together. Finding one that has begun takes quadratic time.
_GRAMMARS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "json_schema",
    "regex",
    "ebnf",
)
# Each of these treats the prompt and the output differently, or depends on the server that was lost.
_UNSAFE = (
    "echo",
    "suffix",
    "prompt_embeds",
    "bad_words",
    "repetition_detection",
    "kv_transfer_params",
    "previous_response_id",
    "conversation",
    "background",
    "enable_response_messages",
)
_TEXT_PARTS = (
    *("message", "text", "input_text", "output_text", "refusal"),
    *("thinking", "redacted_thinking", "reasoning", "reasoning_text"),
    *("tool_use", "function_call", "custom_tool_call"),
    *("tool_result", "function_call_output", "custom_tool_call_output"),
)


@dataclass(frozen=True, slots=True)
class Terms:
    model: str
    cache_salt: str
    limits: dict[str, int]  # The members that limit the output, the one that counts first.
    min_tokens: int
    stops: tuple[str, ...]
    open_penalties: tuple[str, ...]  # The request leaves these to the server, and they are not allowed.
    has_thinking_budget: bool
    wants_usage: bool
    wants_usage_in_every_chunk: bool
    # These two are a text completion's.
    prompt: str | list[int]
    add_special_tokens: bool

    def check_penalties(self, of_the_server: Collection[str]) -> None:
        if any(name in of_the_server for name in self.open_penalties):
            detail = "the server's generation config sets a penalty, which needs `penalties` in resume.allow"
            raise NotResumable(Obstacle.NEEDS_OPT_IN, detail)


def read_terms(body: bytes, api: Api, allowed: Collection[str]) -> Terms:
    """`allowed` is `resume.allow`. Raises `NotResumable`."""
    fields = parse_object(body)
    if fields is None:
        raise NotResumable(Obstacle.PARAMETER, "the body is not strict JSON in UTF-8")
    _check_choices(fields)
    _check_free_text(fields)
    _check_parameters(fields, api)
    _check_opt_ins(fields, allowed)
    if not all(kind in _TEXT_PARTS for kind in _part_types(fields.get("messages") or fields.get("input"))):
        raise NotResumable(Obstacle.MEDIA, "the prompt has parts that are not text")
    limits = {name: _count(fields, name) for name in _LIMITS if fields.get(name) is not None}
    if api is Api.COMPLETIONS and "max_tokens" not in fields:
        limits = {"max_tokens": _COMPLETIONS_DEFAULT_LIMIT}
    options = as_object(fields.get("stream_options"))
    wants_usage = bool(options.get("include_usage"))
    return Terms(
        model=fields.get("model") or "",
        cache_salt=str(fields.get("cache_salt") or ""),
        limits={name: limit for name, limit in limits.items() if limit > 0},  # -1 is llama.cpp's "no limit".
        min_tokens=_count(fields, "min_tokens") if fields.get("min_tokens") else 0,
        stops=_stops(fields),
        open_penalties=tuple(
            name for name in PENALTIES if fields.get(name) is None and "penalties" not in allowed
        ),
        has_thinking_budget=bool(
            fields.get("thinking_token_budget") or as_object(fields.get("thinking")).get("budget_tokens")
        ),
        wants_usage=wants_usage,
        wants_usage_in_every_chunk=wants_usage and bool(options.get("continuous_usage_stats")),
        prompt=_only_prompt(fields.get("prompt")) if api is Api.COMPLETIONS else "",
        add_special_tokens=fields.get("add_special_tokens") is not False,
    )


def _check_choices(fields: Json) -> None:
    if any(fields.get(name) not in (None, 1) for name in ("n", "best_of")) or fields.get("use_beam_search"):
        raise NotResumable(Obstacle.SEVERAL_CHOICES, "the request asks for several choices")


def _check_free_text(fields: Json) -> None:
    """A grammar would start again, and begin a second document inside the first."""
    formats = (
        fields.get("response_format"),
        as_object(fields.get("text")).get("format"),
        as_object(fields.get("output_config")).get("format"),
        fields.get("output_format"),
    )
    if any(each and as_object(each).get("type") != "text" for each in formats) or any(
        map(fields.get, _GRAMMARS)
    ):
        raise NotResumable(Obstacle.STRUCTURED_OUTPUT, "the request asks for structured output")
    choice = fields.get("tool_choice")
    is_free = (choice.get("type") if isinstance(choice, dict) else choice) in (None, "auto", "none")
    tools = map(as_object, fields["tools"]) if isinstance(fields.get("tools"), list) else ()
    if not is_free or any(as_object(tool.get("function", tool)).get("strict") for tool in tools):
        raise NotResumable(Obstacle.STRUCTURED_OUTPUT, "the request forces a tool call, or has a strict tool")


def _check_parameters(fields: Json, api: Api) -> None:
    used = [name for name in _UNSAFE if fields.get(name)]
    if fields.get("prompt_logprobs") is not None:
        used.append("prompt_logprobs")
    if fields.get("include_reasoning") is False:
        used.append("include_reasoning")
    # With -1, the prompt depends on the output's limit.
    if (kept := fields.get("truncate_prompt_tokens")) and (api is Api.COMPLETIONS or kept == -1):
        used.append("truncate_prompt_tokens")
    if api is Api.RESPONSES and "logprobs" in str(fields.get("include")):
        used.append("include")  # The closing events repeat every log probability.
    if _stops(fields) and fields.get("logprobs") not in (None, False):
        used.append("logprobs")  # Those of the word that is written again would come twice.
    if used:
        raise NotResumable(Obstacle.PARAMETER, f"the request sets `{used[0]}`")


def _check_opt_ins(fields: Json, allowed: Collection[str]) -> None:
    used = {
        "seed": fields.get("seed") is not None and fields.get("temperature") != 0,
        "penalties": any(map(fields.get, PENALTIES)),
    }
    for name, is_used in used.items():
        if is_used and name not in allowed:
            raise NotResumable(Obstacle.NEEDS_OPT_IN, f"the request needs `{name}` in resume.allow")


def _stops(fields: Json) -> tuple[str, ...]:
    given = fields.get("stop") or fields.get("stop_sequences") or []
    stops = tuple(map(str, given if isinstance(given, list) else [given]))
    if sum(map(len, stops)) + len(stops) > _MAX_STOP_LENGTH:
        raise NotResumable(Obstacle.PARAMETER, "the request's stop strings are too long")
    return stops


def _part_types(messages: object) -> Iterator[str]:
    """Yields the type of each item and part, also of those inside a tool's result."""
    unread = [(messages, "message")]
    while unread:
        parts, default = unread.pop()
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict):
                yield str(part.get("type") or ("text" if "text" in part else default))
                unread += ((part.get("content"), ""), (part.get("output"), ""))


def _only_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt)):
        return prompt
    raise NotResumable(Obstacle.SEVERAL_CHOICES, "the request has several prompts")


def _count(fields: Json, name: str) -> int:
    value = fields[name]
    if type(value) is not int:
        raise NotResumable(Obstacle.PARAMETER, f"`{name}` is not written as a whole number")
    return value
