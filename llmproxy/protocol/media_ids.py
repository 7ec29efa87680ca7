"""The ids that a client gives its images and other media.

vLLM caches media under a part's `uuid` alone, with no salt, and answers with what it has under that id.
"""

import json
from collections.abc import Callable

from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.rewrite import edit_members, too_deep

# Parts stand in these members of a body. A tool's schema and its arguments may have a `uuid` of their own.
_OF_SCORING = ("query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2")
_TOP_LEVEL = frozenset({"messages", "input", "content_parts", *_OF_SCORING})


def has_media_ids(fields: Json) -> bool:
    return any(name in _TOP_LEVEL and _named_parts(value) for name, value in fields.items())


def rename_media(body: bytes, rename: Callable[[str], str]) -> bytes:
    """`body` is a JSON object that `read_body` took."""
    changes = {}
    try:
        fields = json.loads(body)
        for name in _TOP_LEVEL.intersection(fields):
            for part in _named_parts(fields[name]):
                part["uuid"] = rename(str(part["uuid"]))
                changes[name] = fields[name]
    except RecursionError:
        raise too_deep() from None
    return edit_members(body, changes)


def _named_parts(value: object) -> list[Json]:
    named: list[Json] = []
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if value.get("uuid") is not None:
                named.append(value)
            for name in ("content", "output"):
                if isinstance(inner := value.get(name), (list, dict)):
                    pending.append(inner)
        elif isinstance(value, list) and value and not isinstance(value[0], int):  # These are no token ids.
            pending += value
    return named
