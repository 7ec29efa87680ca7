"""The KV events of one engine, gathered until its step ends. They have the fields of vLLM 0.32's."""

from llmproxy.sim.bodies import Body
from llmproxy.sim.sequence import Sequence
from llmproxy.sim.tokens import TOKEN_BYTES, token_ids


class EventLog:
    """Each event's members are in the order of the older array form, which has no `session_id`."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._events: list[Body] = []

    def take(self) -> list[Body]:
        events = self._events
        self._events = []
        return events

    def stored(self, sequence: Sequence, start: int, end: int) -> None:
        """`start` and `end` count the request's blocks."""
        if start >= end:
            return
        block_bytes = self._block_size * TOKEN_BYTES
        text = (sequence.prompt + sequence.reply)[start * block_bytes : end * block_bytes]
        self._events.append(
            {
                "type": "BlockStored",
                "block_hashes": sequence.hashes[start:end],
                "parent_block_hash": sequence.hashes[start - 1] if start else None,
                "token_ids": token_ids(text),
                "block_size": self._block_size,
                "lora_id": 1 if sequence.adapter else None,
                "medium": "GPU",
                "lora_name": sequence.adapter,
                "extra_keys": [_extra_keys(sequence, index) for index in range(start, end)],
                "group_idx": 0,
                "kv_cache_spec_kind": "full_attention",
                **({"session_id": sequence.session_id} if sequence.session_id else {}),
            }
        )

    def evicted(self, hashes: list[int]) -> None:
        self._events += [_removal([each], "GPU") for each in hashes]

    def offloaded(self, stored: list[int], evicted: list[int]) -> None:
        """By default vLLM says nothing of an offloaded block but its hash: no parent, size or session."""
        if evicted:
            self._events.append(_removal(evicted, "CPU"))
        self._events += [
            {
                "type": "BlockStored",
                "block_hashes": [each],
                "parent_block_hash": None,
                "token_ids": [],
                "block_size": 0,
                "lora_id": None,
                "medium": "CPU",
                "lora_name": None,
                "extra_keys": None,
                "group_idx": 0,
            }
            for each in stored
        ]

    def cleared(self) -> None:
        self._events.append({"type": "AllBlocksCleared"})


def _removal(hashes: list[int], medium: str) -> Body:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": 0}


def _extra_keys(sequence: Sequence, index: int) -> list[str] | None:
    salt = sequence.cache_salt if index == 0 else None
    return [key for key in (sequence.adapter, salt) if key] or None
