"""Errors, in the shapes that vLLM gives them."""

from aiohttp import web

_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def openai_body(self) -> dict[str, object]:
        error = {"message": str(self), "type": _TYPES[self.status], "param": self.param, "code": self.status}
        return {"error": error}

    def response(self, path: str) -> web.Response:
        if path.startswith("/v1/messages"):
            error = {"type": _TYPES[self.status], "message": str(self)}
            return web.json_response({"type": "error", "error": error}, status=self.status)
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
