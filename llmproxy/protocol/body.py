"""Reads from a request body the few facts that routing needs."""

import json
from typing import Any

import orjson

from llmproxy.protocol.coercion import as_integer, is_true
from llmproxy.protocol.errors import Refused
from llmproxy.protocol.json_size import MAX_VALUES, has_too_many_values
from llmproxy.protocol.media_ids import has_media_ids
from llmproxy.protocol.multipart import boundary_of, find_field
from llmproxy.protocol.prompt import MEDIA_SIZE, Prompt, read_prompt
from llmproxy.protocol.replies.facts import as_object
from llmproxy.protocol.replies.last_token import EndingTerms, read_ending_terms
from llmproxy.protocol.routes import Api, Route
from llmproxy.protocol.split.foreign import has_foreign_parameters
from llmproxy.protocol.split.terms import OTHER_ROUTE, Terms, read_terms

MAX_NESTING = 1024  # This is orjson's own limit.
MAX_NAME = 1024
# An engine runs no more than about this many at once, so a larger count says nothing more about load.
MAX_SEQUENCES = 1024
_MAX_OUTPUT_TOKENS = 2**31
_MAX_STREAM_OPTIONS = 16
_MAX_USER = 128
_OFTEN_EDITED = frozenset({"cache_salt", "request_id", "rid", "stream_options"})
_BATCH_PATH = "/v1/chat/completions/batch"
_GENERATE_PATH = "/inference/v1/generate"
_APIS_WITH_CHOICES = (Api.CHAT, Api.COMPLETIONS)


class BodyFacts:
    """What routing needs to know of a body. It is no dataclass, which compiled code is slow to build."""

    model: str = ""
    stream: bool = False
    max_tokens: int = 0  # 0 when the request sets no limit.
    sequences: int = 1  # How many the engine generates for this request, up to MAX_SEQUENCES.
    priority: int | None = None  # The body's `priority` member. In vLLM a lower number goes first.
    is_flex: bool = False  # Its `service_tier` asks for spare capacity only.
    user: str = ""  # The end user, as the client names them.
    is_json: bool = False
    cache_salt: str = ""
    has_media_ids: bool = False
    stream_options: dict[str, Any] | None = None  # None if they are of a shape for the engine to judge.
    has_foreign_parameters: bool = False  # The client wrote its own for the transfer of a cache.
    # These belong to the Responses API.
    previous_response: str = ""
    stores: bool = True
    ending_terms: EndingTerms | None = None

    def __init__(self, prompt: Prompt | None = None) -> None:
        self.prompt = prompt or Prompt()
        # The body lacks these members, so editing them takes no parse.
        self.absent: frozenset[str] = frozenset()
        self.split_terms: Terms = OTHER_ROUTE


def read_body(body: bytes, content_type: str, route: Route) -> BodyFacts:
    if not body and (route.stored_response or "GET" in route.methods):
        return BodyFacts()
    if boundary := boundary_of(content_type):
        return _read_form(body, boundary)
    fields = load_object(body)
    facts = BodyFacts(read_prompt(fields, route.api, len(body)) if route.computes else None)
    facts.model = read_name(fields.get("model"), "model")
    facts.stream = bool(fields.get("stream"))
    facts.max_tokens = _output_limit(fields, route)
    facts.sequences = _count_sequences(fields, route)
    facts.priority = as_integer(fields.get("priority"))
    facts.is_flex = fields.get("service_tier") == "flex"
    facts.user = user[:_MAX_USER] if type(user := fields.get("user")) is str else ""
    facts.is_json = True
    facts.absent = _OFTEN_EDITED.difference(fields)
    facts.cache_salt = salt[:MAX_NAME] if type(salt := fields.get("cache_salt")) is str else ""
    facts.has_media_ids = route.computes and has_media_ids(fields)
    facts.stream_options = _switches(options) if (options := fields.get("stream_options")) else {}
    facts.split_terms = read_terms(fields, route, facts.sequences)
    facts.has_foreign_parameters = has_foreign_parameters(fields)
    if route.api is Api.RESPONSES:
        facts.previous_response = read_name(fields.get("previous_response_id"), "previous_response_id")
        facts.stores = asks_to_store(fields) or is_true(fields.get("background"))
        facts.ending_terms = read_ending_terms(fields) if route.creates_response else None
    return facts


def asks_to_store(fields: dict[str, Any]) -> bool:
    return fields.get("store") is None or is_true(fields["store"])


def _output_limit(fields: dict[str, Any], route: Route) -> int:
    """An engine ignores another API's name for the limit, so a budget that trusted it could be escaped."""
    if route.path == _GENERATE_PATH:
        fields = as_object(fields.get("sampling_params"))
    limit = fields.get("max_output_tokens" if route.api is Api.RESPONSES else "max_tokens")
    if route.api is Api.CHAT or route.path == _BATCH_PATH:
        limit = fields.get("max_completion_tokens") or limit
    if type(limit) is not int:
        limit = as_integer(limit) or 0
    return limit if 0 < limit < _MAX_OUTPUT_TOKENS else 0


def _switches(options: object) -> dict[str, Any] | None:
    if type(options) is not dict or len(options) > _MAX_STREAM_OPTIONS:
        return None
    are_plain = all(len(name) <= MAX_NAME and value in (True, False, None) for name, value in options.items())
    return options if are_plain else None


def _count_sequences(fields: dict[str, Any], route: Route) -> int:
    if route.path == _BATCH_PATH:
        prompts = fields.get("messages")
    elif route.path == _GENERATE_PATH:
        fields, prompts = as_object(fields.get("sampling_params")), None
    elif route.api in _APIS_WITH_CHOICES:
        prompts = fields.get("prompt") if route.api is Api.COMPLETIONS else None
    else:
        return 1
    count = 1
    if "n" in fields or "best_of" in fields:
        # A server that knows `best_of` generates that many, and returns the best `n`.
        count = max(as_integer(fields.get("n")) or 1, as_integer(fields.get("best_of")) or 1, 1)
    # A list of numbers is the token ids of one prompt.
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        count *= len(prompts)
    return min(count, MAX_SEQUENCES)


def read_name(value: object, key: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) or len(value) > MAX_NAME:
        raise Refused(400, "invalid_body", f"`{key}` must be a string of at most {MAX_NAME} characters.")
    return value


def _read_form(body: bytes, boundary: bytes) -> BodyFacts:
    model = find_field(body, boundary, b"model")
    stream = find_field(body, boundary, b"stream")
    facts = BodyFacts(Prompt(size=MEDIA_SIZE))
    facts.model = read_name(body[model].decode("utf-8", "replace"), "model") if model else ""
    facts.stream = stream is not None and body[stream].lower() in (b"true", b"1")
    return facts


def load_object(body: bytes) -> dict[str, Any]:
    if has_too_many_values(body):
        raise Refused(413, "body_too_large", f"The request's body has more than {MAX_VALUES} JSON values.")
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise _too_deep() from None
        value = _load_leniently(body)
    if not isinstance(value, dict):
        raise Refused(400, "invalid_body", "The request body must be a JSON object.")
    return value


def _load_leniently(body: bytes) -> object:
    """vLLM reads with Python's `json`, which also takes NaN, lone surrogates and a byte order mark."""
    if not json.detect_encoding(body).startswith("utf-8"):
        raise Refused(400, "invalid_json", "The request body must be JSON in UTF-8, not in UTF-16 or UTF-32.")
    try:
        return json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise Refused(400, "invalid_json", f"The request body is not valid JSON: {error}.") from None


def _too_deep() -> Refused:
    return Refused(400, "invalid_json", f"The request body is nested too deeply; the limit is {MAX_NESTING}.")
