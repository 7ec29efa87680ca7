"""What a request's body says about whether it can be split."""

from typing import NamedTuple

from llmproxy.protocol.coercion import is_true
from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.routes import Api, Route

# vLLM runs these tools itself and then generates again, with the same transfer parameters.
_SERVER_TOOLS = ("mcp", "code_interpreter", "container", "web_search_preview")
# Every member that this module reads outside the Responses API. One test of the set spares most requests.
_MEMBERS = frozenset(
    {
        "echo",
        "max_completion_tokens",
        "prompt_embeds",
        "prompt_logprobs",
        "truncate_prompt_tokens",
        "use_beam_search",
    }
)


class Terms(NamedTuple):
    obstacle: str = ""  # Why the request must be served whole, as a sentence.
    has_completion_limit: bool = False  # It has `max_completion_tokens`, which wins over `max_tokens`.
    may_be_stored: bool = False  # It is a response that an engine with a store would keep.


_USUAL = Terms()
OTHER_ROUTE = Terms("Only chat, completions, Messages and Responses are split.")
_LOGPROBS = "It asks for the prompt's log probabilities, which only the prefill server would have."
_FOLLOW_UP = "It continues a stored response, which only its decode server has."
_BACKGROUND = "It runs in the background, so its blocks might be read after their lease."
_SERVER_TOOL = "It has a tool that the engine runs itself, after which it would read the blocks again."
# These obstacles hold for SGLang too, so a request's obstacle is one of them if it can be. The others come of
# vLLM's one set of parameters, and of its prefill's limit of one token.
OF_EVERY_CONNECTOR = frozenset({OTHER_ROUTE.obstacle, _LOGPROBS, _FOLLOW_UP, _BACKGROUND, _SERVER_TOOL})
_SEVERAL = "It asks for several replies, and a prefill server hands over the blocks of only one."
# The legs have other limits on their output, so they may cut a prompt at other places. Nothing would notice.
_TRUNCATED = "It asks for its prompt to be truncated, which the two servers may do differently."


def read_terms(fields: Json, route: Route, sequences: int) -> Terms:
    if not route.generates:
        return OTHER_ROUTE
    if route.api is Api.RESPONSES:
        return Terms(_obstacle_in_response(fields), may_be_stored=fields.get("store") is None)
    if sequences == 1 and _MEMBERS.isdisjoint(fields):
        return _USUAL
    obstacle = _obstacle_in_completion(fields, sequences)
    return Terms(obstacle, has_completion_limit="max_completion_tokens" in fields)


def _obstacle_in_completion(fields: Json, sequences: int) -> str:
    has_logprobs = fields.get("logprobs") is not None and fields["logprobs"] is not False
    if fields.get("prompt_logprobs") is not None or (has_logprobs and is_true(fields.get("echo"))):
        return _LOGPROBS
    if sequences > 1:
        return _SEVERAL
    if is_true(fields.get("use_beam_search")):
        return "It uses beam search, which makes several requests of the engine."
    if fields.get("prompt_embeds") is not None:
        return "It has `prompt_embeds`, which may be several prompts."
    if fields.get("truncate_prompt_tokens") is not None:
        return _TRUNCATED
    return ""


def _obstacle_in_response(fields: Json) -> str:
    if fields.get("previous_response_id"):
        return _FOLLOW_UP
    if is_true(fields.get("background")):
        return _BACKGROUND
    tools = fields.get("tools")
    if type(tools) is list and any(as_object(tool).get("type") in _SERVER_TOOLS for tool in tools):
        return _SERVER_TOOL
    if is_true(fields.get("store")):
        return "It asks for its response to be stored."
    if fields.get("truncation") == "auto":
        return _TRUNCATED
    return ""
