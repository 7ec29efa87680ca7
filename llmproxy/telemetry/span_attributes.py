"""A request's record in the words of OpenTelemetry's semantic conventions for HTTP servers and GenAI."""

import contextlib
from types import MappingProxyType

from yarl import URL

from llmproxy.contract import Inbound
from llmproxy.protocol.routes import Api, Route, find_route
from llmproxy.telemetry.records import RequestRecord

_KNOWN_METHODS = frozenset({"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"})
_OPERATIONS = MappingProxyType(
    {
        Api.CHAT: "chat",
        Api.MESSAGES: "chat",
        Api.RESPONSES: "chat",
        Api.COMPLETIONS: "text_completion",
        Api.AUDIO: "audio",
    }
)
_OPERATIONS_BY_PATH = MappingProxyType({"/v2/embed": "embeddings", "/v1/chat/completions/batch": "chat"})
# Any path under /v1/audio is forwarded, and these are the usual ones.
_AUDIO_PATHS = frozenset({"/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations"})

_Attributes = dict[str, str | float | None]


def span_name(record: RequestRecord) -> str:
    """A name must have few values, so nothing that a client made up goes into it."""
    method = record.method if record.method in _KNOWN_METHODS else "HTTP"
    route = _matched_route(record)
    return f"{method} {_template(route)}" if route else method


def span_attributes(record: RequestRecord, inbound: Inbound) -> dict[str, str | float]:
    route = _matched_route(record)
    attributes = _http(record, inbound, route) | _gen_ai(record, route) | _own(record)
    return {
        name: _valid_text(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value not in (None, "")
    }


def _matched_route(record: RequestRecord) -> Route | None:
    route = find_route(record.path)
    return route if route and record.method in route.methods else None


def _template(route: Route) -> str:
    if route.stored_response:
        action = route.path.removeprefix(f"/v1/responses/{route.stored_response}")
        return f"/v1/responses/{{response_id}}{action}"
    if route.api is Api.AUDIO and route.path not in _AUDIO_PATHS:
        return "/v1/audio/{path}"
    return route.path


def _http(record: RequestRecord, inbound: Inbound, route: Route | None) -> _Attributes:
    is_known = record.method in _KNOWN_METHODS
    attributes: _Attributes = {
        "http.request.method": record.method if is_known else "_OTHER",
        "http.request.method_original": None if is_known else record.method,
        "http.response.status_code": record.status,
        "http.route": _template(route) if route else None,
        "url.scheme": inbound.scheme,
        "url.path": record.path,
        "url.query": _without_values(inbound.query),
        "network.protocol.version": inbound.http_version,
        "client.address": record.client_address,
        "user_agent.original": inbound.user_agent,
        "error.type": str(record.error or record.status) if record.failed else None,
    }
    with contextlib.suppress(ValueError):  # A client may send anything as its `Host`.
        server = URL(f"{inbound.scheme}://{inbound.host}")
        if server.raw_host:
            attributes |= {"server.address": server.raw_host, "server.port": server.port}
    return attributes


def _without_values(query: str) -> str:
    """Some clients put their key in the query, under a name that we cannot know."""
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    return "&".join(f"{name}=REDACTED" if equals else "REDACTED" for name, equals, _ in pairs)


def _gen_ai(record: RequestRecord, route: Route | None) -> _Attributes:
    attributes: _Attributes = {"gen_ai.request.model": record.model}
    if route and route.computes:
        attributes["gen_ai.operation.name"] = _operation(route)
        # The conventions use the provider to tell whose API is spoken, whoever hosts the model.
        attributes["gen_ai.provider.name"] = "anthropic" if route.api is Api.MESSAGES else "openai"
    if record.usage:
        attributes["gen_ai.usage.input_tokens"] = record.usage.prompt
        attributes["gen_ai.usage.output_tokens"] = record.usage.output
    return attributes


def _operation(route: Route) -> str:
    """An operation that the conventions do not name takes the last word of its path, such as `rerank`."""
    return _OPERATIONS.get(route.api) or _OPERATIONS_BY_PATH.get(route.path) or route.path.rpartition("/")[2]


def _own(record: RequestRecord) -> _Attributes:
    endpoint = record.endpoint
    return {
        "llmproxy.request_id": record.id,
        "llmproxy.key": record.key_name,
        "llmproxy.pool": record.pool,
        "llmproxy.endpoint": endpoint.name if endpoint else None,
        "llmproxy.session": record.session if endpoint else None,
        "llmproxy.predicted_cached_tokens": record.predicted_cached if endpoint else None,
        "llmproxy.queued_s": record.queued,
        "llmproxy.attempts": len(record.attempts),
    }


def _valid_text(text: str) -> str:
    """A client's bytes that are not UTF-8 would make the exporter drop the attribute, or the whole batch."""
    return text.encode("utf-8", "backslashreplace").decode()
