"""Reads JSON bodies and checks the types of their fields."""

from typing import Any, TypeVar

import orjson
from aiohttp import web

from llmproxy.sim.errors import ApiError

Body = dict[str, Any]
_T = TypeVar("_T")


async def read_body(request: web.Request) -> Body:
    try:
        body = orjson.loads(await request.read())
    except orjson.JSONDecodeError as error:
        raise ApiError(400, f"JSON decode error: {error.msg}", f"body.{error.pos}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", "body")
    return body


def json_reply(body: Body) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json")


def optional(body: Body, key: str, kind: type[_T]) -> _T | None:
    value = body.get(key)
    if value is not None and type(value) is not kind:
        raise ApiError(400, f"`{key}` must be of type {kind.__name__}.", key)
    return value


def required(body: Body, key: str, kind: type[_T]) -> _T:
    value = optional(body, key, kind)
    if value is None:
        raise ApiError(400, f"`{key}` is required.", key)
    return value


def positive(body: Body, key: str) -> int | None:
    value = optional(body, key, int)
    if value is not None and value < 1:
        raise ApiError(400, f"{key} must be at least 1, got {value}.", key)
    return value
