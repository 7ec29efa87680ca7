"""Errors, in the shapes that vLLM gives them."""

from aiohttp import web

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_TYPES = {400: "invalid_request_error", 404: "not_found_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, *, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind or _TYPES[status]
        self.status = status
        self.param = param

    def openai_body(self) -> dict[str, object]:
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}
        return {"error": error}

    def anthropic_error(self) -> dict[str, str]:
        return {"type": _ANTHROPIC_TYPES.get(self.status, "api_error"), "message": str(self)}

    def response(self, path: str) -> web.Response:
        if path.startswith("/v1/messages"):
            return web.json_response({"type": "error", "error": self.anthropic_error()}, status=self.status)
        return web.json_response(self.openai_body(), status=self.status)


class SchemaError(ApiError):
    """A body does not fit its route's schema. vLLM answers in OpenAI's shape, even on Messages."""

    def __init__(self, message: str, member: str = "") -> None:
        super().__init__(400, message, f"body.{member}" if member else "body", kind="Bad Request")

    def response(self, path: str) -> web.Response:
        return web.json_response(self.openai_body(), status=self.status)


class GenerationError(ApiError):
    """This error comes from the engine, so a stream has already answered 200."""


class EngineDeadError(GenerationError):
    def __init__(self) -> None:
        super().__init__(500, "The server had an error while processing your request.")


class TransferError(GenerationError):
    """Unlike the others, this one follows the events that open a stream."""

    def __init__(self) -> None:
        super().__init__(500, "Internal server error")
