"""The ids that a client gives its images and other media.

vLLM caches media under a part's `uuid` alone, with no salt, and answers with what it has under that id.
"""

import json
from collections.abc import Callable, Iterator

from llmproxy.protocol.replies.facts import Json
from llmproxy.protocol.rewrite import edit_members

# Parts stand in these members of a body. A tool's schema and its arguments may have a `uuid` of their own.
_OF_SCORING = ("query", "queries", "documents", "items", "data_1", "data_2", "text_1", "text_2")
_TOP_LEVEL = frozenset({"messages", "input", "content_parts", *_OF_SCORING})
_NESTED = ("content", "output")


def has_media_ids(fields: Json) -> bool:
    return any(any(_named_parts(fields[name])) for name in _TOP_LEVEL.intersection(fields))


def rename_media(body: bytes, rename: Callable[[str], str]) -> bytes:
    """`body` is a JSON object that `read_body` took."""
    fields, changes = json.loads(body), {}
    for name in _TOP_LEVEL.intersection(fields):
        for part in _named_parts(fields[name]):
            part["uuid"] = rename(str(part["uuid"]))
            changes[name] = fields[name]
    return edit_members(body, changes)


def _named_parts(value: object) -> Iterator[Json]:
    pending = [value]
    while pending:
        value = pending.pop()
        if type(value) is dict:
            if value.get("uuid") is not None:
                yield value
            pending += [inner for name in _NESTED if type(inner := value.get(name)) in (list, dict)]
        elif type(value) is list and value and type(value[0]) is not int:  # These are not token ids.
            pending += value
