"""Writes a page of `/v1/responses/{id}/input_items`."""

from urllib.parse import parse_qsl

from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.replies.facts import Json, as_object
from llmproxy.protocol.turns import dump, id_at, with_ids

_LIMITS = {str(limit): limit for limit in range(1, 101)}


def list_input_items(items: bytes, query: str) -> bytes:
    options = dict(parse_qsl(query))
    limit, order, after = (
        _LIMITS.get(options.get("limit", "20")),
        options.get("order", "desc"),
        options.get("after"),
    )
    if limit is None or order not in ("asc", "desc"):
        raise Refused(400, "invalid_query", "`limit` must be from 1 to 100, and `order` must be asc or desc.")
    by_id: dict[str, Json] = {}
    for item, place in with_ids(items):
        # A client that pages by an id which occurs twice would never reach the end.
        by_id[id_at(item, place.digest) if place.id in by_id else place.id] = as_object(item)
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after:
        if after not in by_id:
            raise Refused(404, "item_not_found", f"The response has no input item {quoted(after)}.")
        del ids[: ids.index(after) + 1]
    page = ids[:limit]
    return dump(
        {
            "object": "list",
            "data": [_in_full(by_id[each]) | {"id": each} for each in page],
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
            "has_more": len(ids) > limit,
        }
    )


def _in_full(item: Json) -> Json:
    """A request may write a message in short, but SDKs expect every member in a list."""
    if "role" not in item:
        return item
    message = {"type": "message", "status": "completed", **item}
    if type(text := item.get("content")) is str:
        part = (
            {"type": "output_text", "annotations": []}
            if item["role"] == "assistant"
            else {"type": "input_text"}
        )
        message["content"] = [{**part, "text": text}]
    return message
