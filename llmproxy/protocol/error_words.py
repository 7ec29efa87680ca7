"""Finds the words in a back end's error, which may be JSON of several shapes, HTML or plain text.

They are only for people to read, and nothing is decided by them.
"""

import html
import re

from llmproxy.protocol.replies.document import parse_object

_MOST_READ = 16 * 1024
_LONGEST = 2000
_IS_HTML = re.compile(r"\s*<(?:!doctype|html|head|body|h1)\b", re.IGNORECASE)
# Each alternative matches wherever it begins, if need be up to the end, so the text is read only once.
_MARKUP = re.compile(r"<(style|script)\b.*?(?:</\1>|\Z)|<[^>]*>?", re.IGNORECASE | re.DOTALL)


def error_words(body: bytes) -> str:
    if words := _in_json(parse_object(body)):
        return words[:_LONGEST]
    text = body[:_MOST_READ].decode(errors="replace")
    if _IS_HTML.match(text):
        text = " ".join(html.unescape(_MARKUP.sub(" ", text)).split())
    return text.strip()[:_LONGEST]


def _in_json(document: dict[str, object] | None) -> str:
    for name in ("error", "message", "detail"):
        value = document.get(name) if document else None
        if isinstance(value, dict):
            value = value.get("message")
        if isinstance(value, list):
            # FastAPI lists what it found invalid, and repeats the request's `input` with each entry.
            entries = [each for each in value if isinstance(each, dict)]
            value = "; ".join(f"{_place(each.get('loc'))}{each['msg']}" for each in entries if "msg" in each)
        if value and isinstance(value, str):
            return value
    return ""


def _place(location: object) -> str:
    return f"{'.'.join(map(str, location))}: " if isinstance(location, list) and location else ""
