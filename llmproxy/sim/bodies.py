"""Reads JSON bodies and checks the types of their fields."""

from typing import Any, TypeVar

import orjson
from aiohttp import web

from llmproxy.sim.errors import ApiError, SchemaError

Body = dict[str, Any]
_T = TypeVar("_T")


async def read_body(request: web.Request) -> Body:
    try:
        body = orjson.loads(await request.read())
    except orjson.JSONDecodeError as error:
        raise SchemaError(f"JSON decode error: {error.msg}", str(error.pos)) from None
    if not isinstance(body, dict):
        raise SchemaError("The body must be a JSON object.")
    return body


def json_reply(body: Body) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json")


def optional(body: Body, key: str, kind: type[_T]) -> _T | None:
    value = body.get(key)
    if value is not None and type(value) is not kind:
        raise SchemaError(f"`{key}` must be of type {kind.__name__}.", key)
    return value


def required(body: Body, key: str, kind: type[_T]) -> _T:
    value = optional(body, key, kind)
    if value is None:
        raise SchemaError(f"`{key}` is required.", key)
    return value


def positive(body: Body, key: str) -> int | None:
    value = optional(body, key, int)
    if value is not None and value < 1:
        raise ApiError(400, f"{key} must be at least 1, got {value}.", key)
    return value
