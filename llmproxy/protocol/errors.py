"""The proxy's own errors, in the shapes that the OpenAI and Anthropic SDKs read."""

from types import MappingProxyType

import orjson

from llmproxy.protocol.routes import Api

_MAX_QUOTED = 100
_ANTHROPIC_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        504: "timeout_error",
    }
)


class Refused(Exception):
    """Ends a request with this status.

    `code` becomes a metric label, so it is a constant. `message` is shown to the client.
    `retry_after` is in seconds, for when waiting helps.
    """

    def __init__(self, status: int, code: str, message: str, retry_after: int | None = None) -> None:
        super().__init__(status, code, message, retry_after)
        self.status = status
        self.code = code
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message


def quoted(client_text: str) -> str:
    """Client text as it may stand in a message: short, with control characters and surrogates escaped."""
    if len(client_text) > _MAX_QUOTED:
        client_text = client_text[:_MAX_QUOTED] + "..."
    return repr(client_text)


def _error_type(status: int) -> str:
    return _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")


def _openai_fields(error: Refused) -> dict[str, str | None]:
    return {"message": error.message, "type": _error_type(error.status), "param": None, "code": error.code}


def error_body(error: Refused, anthropic: bool = False) -> bytes:
    if anthropic:
        return orjson.dumps(
            {"type": "error", "error": {"type": _error_type(error.status), "message": error.message}}
        )
    return orjson.dumps({"error": _openai_fields(error)})


def error_event(error: Refused, api: Api) -> bytes:
    """The last event of a stream that was cut."""
    if api is Api.MESSAGES:
        return b"event: error\ndata: %b\n\n" % error_body(error, anthropic=True)
    if api is Api.RESPONSES:
        # The Responses API has its fields at the top, but the SDK raises only on a nested `error`.
        fields = _openai_fields(error)
        return b"event: error\ndata: %b\n\n" % orjson.dumps({**fields, "type": "error", "error": fields})
    return b"data: %b\n\n" % error_body(error)


def shutting_down() -> Refused:
    return Refused(503, "shutting_down", "The proxy is shutting down.", retry_after=1)


def internal_error() -> Refused:
    return Refused(500, "internal_error", "The proxy failed; see its log.")
