"""Makes text from clients and back ends safe for logs and terminals."""

import json

import orjson


def printable(text: str) -> str:
    """Escapes control characters, so that the text can neither start a line nor drive a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def printable_json(value: object) -> str:
    """JSON need only escape controls below U+0020, but a terminal also obeys those from U+007F to U+009F."""
    text = orjson.dumps(value).decode()
    return text if text.isprintable() else json.dumps(value, separators=(",", ":"))
