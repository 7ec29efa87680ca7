"""Reads the msgpack of vLLM's event batches. Token ids are the prompts themselves, and are never decoded."""

from collections.abc import Iterator

import msgspec

from llmproxy.protocol.kv_events import Cleared, Event, Removed, Stored

# Other groups, such as sliding windows, skip blocks, so they say less of a prefix.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention")
_MAX_BLOCK_SIZE = 2**20
_MAX_TEXT = 64

_Hash = int | bytes


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[msgspec.Raw]


class _Fields(msgspec.Struct):
    """Any event, as a map. A member that is not named here is skipped."""

    type: str
    block_hashes: list[_Hash] = []
    parent_block_hash: _Hash | None = None
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None


# Older servers send an array: the event's type, and then its fields in this order.
_ARRAY_FIELDS = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
        *("extra_keys", "group_idx", "kv_cache_spec_kind"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}

_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_event = msgspec.msgpack.Decoder(_Fields | list[msgspec.Raw]).decode


class Decoder:
    """One publisher's. Of a model with several groups of layers, it gives the events of one."""

    def __init__(self) -> None:
        self.has_tags: bool | None = None  # None until a store has shown it.
        self._group: int | None = None

    def events(self, payload: bytes) -> Iterator[Event]:
        """Decodes as it is iterated, so that the caller can pause in a long batch. Raises ValueError."""
        try:
            for raw in _decode_batch(payload).events:
                decoded = _decode_event(raw)
                event = self._event(decoded if isinstance(decoded, _Fields) else _from_array(decoded))
                if isinstance(event, Stored) and not event.tier:
                    self.has_tags = isinstance(decoded, _Fields) or bool(self.has_tags)
                if event:
                    yield event
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def _event(self, fields: _Fields) -> Event | None:
        if fields.type == "AllBlocksCleared":
            return Cleared()
        tier = "" if fields.medium in (None, "GPU") else str(fields.medium)[:_MAX_TEXT]
        group = fields.group_idx or 0
        is_store = fields.type == "BlockStored"
        if is_store and not tier and self._group is None and fields.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS:
            self._group = group
        if group != self._group or not fields.block_hashes:
            return None
        # The engine's hashes are signed or unsigned numbers, or bytes. Any of them is only ever compared.
        keys = list(map(hash, fields.block_hashes))
        if not is_store:
            return Removed(keys, tier) if fields.type == "BlockRemoved" else None
        if not (0 if tier else 1) <= fields.block_size <= _MAX_BLOCK_SIZE:
            raise ValueError(f"a block cannot have {fields.block_size} tokens")
        parent = None if fields.parent_block_hash is None else hash(fields.parent_block_hash)
        return Stored(keys, parent, fields.block_size, tier, (fields.session_id or "")[:_MAX_TEXT])


def _from_array(items: list[msgspec.Raw]) -> _Fields:
    if not items:
        raise ValueError("an event has no type")
    kind = msgspec.msgpack.decode(items[0], type=str)
    named = dict(zip(_ARRAY_FIELDS.get(kind, ()), items[1:], strict=False))
    wanted = {name: msgspec.msgpack.decode(named[name]) for name in named.keys() & _Fields.__struct_fields__}
    return msgspec.convert({"type": kind, **wanted}, _Fields)
