"""Reads a back end's `/v1/models`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from types import MappingProxyType
from typing import Any

import orjson

# vLLM makes up new times and permission ids for every listing.
_MADE_UP = MappingProxyType({"created": None, "permission": None})
_MAX_ALIASES = 64
_MAX_COLONS = 4


@dataclass(frozen=True, slots=True)
class ListedModel:
    parent: str | None  # For an adapter, this names its base model.
    max_tokens: int | None  # This is the longest context that the model takes.
    entry: Mapping[str, Any] = field(compare=False)
    root: str | None = None  # This names the checkpoint, which can change while the model's name stays.
    version: str = ""  # For an adapter, this is a digest of its `root`.

    def is_listed_as(self, entry: Mapping[str, Any]) -> bool:
        return {**self.entry, **_MADE_UP} == {**entry, **_MADE_UP}


def parse_model_list(
    page: bytes, known: Mapping[str, ListedModel] | None = None
) -> dict[str, ListedModel] | None:
    """None when the page is not a list of models.

    A model that is the same as a `known` one is given as that, so a fleet keeps one copy of each entry.
    """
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
        parent = _text(entry, "parent")
        length = _context_length(entry) or _context_length(entries.get(parent or "", {}))
        same = known.get(name) if known else None
        if same and same.max_tokens == length and same.is_listed_as(entry):
            models[name] = same
        else:
            root = _text(entry, "root")
            version = blake2b(root.encode(), digest_size=8).hexdigest() if parent and root else ""
            models[name] = ListedModel(parent, length, entry, root, version)
    return {**models, **_aliases(models)}


def base_of_adapter(name: str, models: Mapping[str, ListedModel]) -> str | None:
    """SGLang takes `base:adapter`, and lists neither that form nor an adapter that it has evicted."""
    for base in possible_bases(name):
        listed = models.get(base)
        if listed and not listed.parent and listed.entry.get("owned_by") == "sglang":
            return base
    return None


def possible_bases(name: str) -> list[str]:
    """Both a base and an adapter may have colons of their own."""
    parts = name.rstrip(":").split(":", _MAX_COLONS)
    return [":".join(parts[:count]) for count in range(1, len(parts))]


def _aliases(models: Mapping[str, ListedModel]) -> dict[str, ListedModel]:
    """llama.cpp has one entry for a model, with its other names in `aliases`."""
    found = {}
    for model in models.values():
        aliases = model.entry.get("aliases")
        for alias in aliases[:_MAX_ALIASES] if isinstance(aliases, list) else ():
            if isinstance(alias, str) and alias and alias not in models:
                found[alias] = replace(model, entry={**model.entry, "id": alias})
    return found


def _text(entry: Mapping[str, Any], member: str) -> str | None:
    value = entry.get(member)
    return value if isinstance(value, str) else None


def _context_length(entry: Mapping[str, Any]) -> int | None:
    meta = entry.get("meta")  # llama.cpp reports the length here.
    length = entry.get("max_model_len") or (meta.get("n_ctx") if isinstance(meta, dict) else None)
    return length if type(length) is int and length > 0 else None
