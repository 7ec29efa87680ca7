"""What an engine says of its KV cache: where it publishes events, and the events without their tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import orjson


class Stored(NamedTuple):
    """A chain of blocks, each the child of the one before. Keys are the engine's hashes, made ints."""

    keys: Sequence[int]
    parent: int | None  # None at the start of a prompt.
    block_size: int  # In tokens. An offload tier may give 0.
    tier: str  # Empty for the GPU.
    tag: str  # The request's `X-Session-ID`, if it had one.


class Removed(NamedTuple):
    keys: Sequence[int]
    tier: str


class Cleared:
    """All blocks are gone."""


Event = Stored | Removed | Cleared


class Source(NamedTuple):
    """The ZeroMQ addresses of one rank's publisher, as the server lists them."""

    address: str
    replay_address: str | None


def parse_sources(page: bytes) -> Mapping[int, Source]:
    """Reads `/kv_event_sources`, by the ranks' `engine` labels. Any other page lists none."""
    try:
        ranks = orjson.loads(page).items()
        return {
            int(label): Source(rank["endpoint"], _text(rank.get("replay_endpoint")))
            for label, rank in ranks
            if rank.get("enable_kv_cache_events", True) and rank.get("publisher") != "null"
            if _text(rank.get("endpoint"))
        }
    except (ValueError, AttributeError):
        return {}


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
