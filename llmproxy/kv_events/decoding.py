"""Reads the msgpack of vLLM's event batches. Token ids are the prompts themselves, and are never decoded."""

from collections.abc import Iterable, Iterator

import msgspec

from llmproxy.protocol.kv_events import Cleared, Event, Removed, Stored

# Other groups, such as sliding windows, skip blocks, so they say less of a prefix.
_WHOLE_PREFIX_KINDS = (None, "full_attention", "mla_attention")
_MAX_BLOCK_SIZE = 2**20
_MAX_TEXT = 64
_EVENTS_IN_A_PIECE = 256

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
    """Decodes one publisher's events. Of a model with several groups of layers, it follows one group."""

    def __init__(self) -> None:
        self.has_tags: bool | None = None  # None until a store has shown it.
        self._group: int | None = None

    def pieces(self, payload: bytes) -> Iterator[list[Event]]:
        """Decodes a batch a piece at a time, so that the caller can pause in between. Raises ValueError."""
        try:
            raw = _decode_batch(payload).events
            for start in range(0, len(raw), _EVENTS_IN_A_PIECE):
                yield self._read(map(_decode_event, raw[start : start + _EVENTS_IN_A_PIECE]))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def _read(self, decoded: Iterable[_Fields | list[msgspec.Raw]]) -> list[Event]:
        """vLLM sends an event for each evicted block. Joined, they cost a fraction."""
        events: list[Event] = []
        removed: list[_Hash] = []
        medium = None
        for each in decoded:
            fields = each if isinstance(each, _Fields) else _from_array(each)
            is_removal = fields.type == "BlockRemoved"
            if removed and not (is_removal and fields.medium == medium):
                events.append(Removed(_keys(removed), _tier(medium)))
                removed = []
            if is_removal and (fields.group_idx or 0) == self._group:
                removed += fields.block_hashes
                medium = fields.medium
            elif fields.type == "BlockStored":
                events += self._read_store(fields, is_map=fields is each)
            elif fields.type == "AllBlocksCleared":
                events.append(Cleared())
        return [*events, Removed(_keys(removed), _tier(medium))] if removed else events

    def _read_store(self, fields: _Fields, is_map: bool) -> Iterator[Stored]:
        tier, group = _tier(fields.medium), fields.group_idx or 0
        if not tier and self._group is None and fields.kv_cache_spec_kind in _WHOLE_PREFIX_KINDS:
            self._group = group
        if group != self._group or not fields.block_hashes:
            return
        if not (0 if tier else 1) <= fields.block_size <= _MAX_BLOCK_SIZE:
            raise ValueError(f"a block cannot have {fields.block_size} tokens")
        self.has_tags = is_map or bool(self.has_tags)
        parent = None if fields.parent_block_hash is None else hash(fields.parent_block_hash)
        tag = (fields.session_id or "")[:_MAX_TEXT]
        yield Stored(_keys(fields.block_hashes), parent, fields.block_size, tier, tag)


def _keys(hashes: list[_Hash]) -> list[int]:
    """An engine's hashes are signed or unsigned numbers, or bytes. They are only ever compared."""
    return list(map(hash, hashes))


def _tier(medium: str | None) -> str:
    return "" if medium is None or medium == "GPU" else medium[:_MAX_TEXT]


def _from_array(items: list[msgspec.Raw]) -> _Fields:
    if not items:
        raise ValueError("an event has no type")
    kind = msgspec.msgpack.decode(items[0], type=str)
    named = dict(zip(_ARRAY_FIELDS.get(kind, ()), items[1:], strict=False))
    wanted = {name: msgspec.msgpack.decode(named[name]) for name in named.keys() & _Fields.__struct_fields__}
    return msgspec.convert({"type": kind, **wanted}, _Fields)
