from aiohttp import web

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def response(self, path: str) -> web.Response:
        error = {"message": str(self), "type": _TYPES[self.status]}
        if path.startswith("/v1/messages"):
            return web.json_response({"type": "error", "error": error}, status=self.status)
        return web.json_response(
            {"error": {**error, "param": self.param, "code": self.status}}, status=self.status
        )
