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
_SEVERAL = Terms("It asks for several replies, and a prefill server hands over the blocks of only one.")
# The legs have other limits on their output, so they may cut a prompt at other places. Nothing would notice.
_TRUNCATED = "It asks for its prompt to be truncated, which the two servers may do differently."


def read_terms(fields: Json, route: Route, sequences: int) -> Terms:
    if not route.generates:
        return OTHER_ROUTE
    if sequences > 1:
        return _SEVERAL
    if route.api is Api.RESPONSES:
        return Terms(_obstacle_in_response(fields), may_be_stored=fields.get("store") is None)
    if _MEMBERS.isdisjoint(fields):
        return _USUAL
    return Terms(_obstacle_in_completion(fields), has_completion_limit="max_completion_tokens" in fields)


def _obstacle_in_completion(fields: Json) -> str:
    if is_true(fields.get("use_beam_search")):
        return "It uses beam search, which makes several requests of the engine."
    has_logprobs = fields.get("logprobs") is not None and fields["logprobs"] is not False
    if fields.get("prompt_logprobs") is not None or (has_logprobs and is_true(fields.get("echo"))):
        return "It asks for the prompt's log probabilities, which only the prefill server would have."
    if fields.get("prompt_embeds") is not None:
        return "It has `prompt_embeds`, which may be several prompts."
    if fields.get("truncate_prompt_tokens") is not None:
        return _TRUNCATED
    return ""


def _obstacle_in_response(fields: Json) -> str:
    if fields.get("previous_response_id"):
        return "It continues a stored response, which only its decode server has."
    if is_true(fields.get("background")):
        return "It runs in the background, so its blocks might be read after their lease."
    if is_true(fields.get("store")):
        return "It asks for its response to be stored."
    if fields.get("truncation") == "auto":
        return _TRUNCATED
    tools = fields.get("tools")
    if type(tools) is list and any(as_object(tool).get("type") in _SERVER_TOOLS for tool in tools):
        return "It has a tool that the engine runs itself, after which it would read the blocks again."
    return ""
