"""Reads a back end's `/v1/models`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson


@dataclass(frozen=True, slots=True)
class ListedModel:
    parent: str | None  # For an adapter, this names its base model.
    max_tokens: int | None  # This is the longest context that the model takes.
    # The entry is not compared, because vLLM makes up new times and permission ids for every listing.
    entry: Mapping[str, Any] = field(compare=False)


def parse_model_list(page: bytes) -> dict[str, ListedModel] | None:
    """None when the page is not a list of models."""
    try:
        data = orjson.loads(page)["data"]
        entries = {entry["id"]: entry for entry in data if isinstance(entry["id"], str)}
        # The entries are passed on to clients, and orjson cannot write as deep a nesting as it reads.
        orjson.dumps({"data": data})
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return None
    if not isinstance(data, list):
        return None
    models = {}
    for name, entry in entries.items():
        parent = entry.get("parent") if isinstance(entry.get("parent"), str) else None
        length = _context_length(entry) or _context_length(entries.get(parent or "", {}))
        models[name] = ListedModel(parent, length, entry)
    return models


def _context_length(entry: Mapping[str, Any]) -> int | None:
    meta = entry.get("meta")  # llama.cpp reports the length here.
    length = entry.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return length if type(length) is int and length > 0 else None
