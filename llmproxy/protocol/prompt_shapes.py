"""Checks the shapes of the JSON values that a prompt is read from, which a client may send in any form."""

from typing import Any

import orjson


class OddShape(Exception):
    """A value is of a kind that no API allows in its place."""


def an_object(value: object) -> dict[str, Any]:
    if type(value) is not dict:
        raise OddShape
    return value


def a_list(value: object) -> list[Any]:
    if type(value) is not list:
        raise OddShape
    return value


def a_text(value: object) -> str:
    if type(value) is not str:
        raise OddShape
    return value


def encode_json(value: object, *, sort_keys: bool = True) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:  # It is nested too deeply, or has a lone surrogate or a huge integer.
        raise OddShape from None
