"""Format 1 of messages and stored values, as docs/store-format.md gives it.

Fields may be added to objects, since readers pass over those they do not know. Any other change is a new
format. Readers raise ValueError for all that they cannot use, before any of it is applied.
"""

import struct
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel, Field, TypeAdapter

from llmproxy.cluster.store import FORMAT, Store
from llmproxy.protocol.prompt import BLOCK_END
from llmproxy.sessions import Entry, Kind

_BLOCK_SIZE = 8  # in bytes, when packed
_MAX_BLOCKS = 4096
StoreTime = Annotated[int, Field(ge=0, lt=2**62)]
_Amount = Annotated[int, Field(ge=0, lt=2**40)]
_Key = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Binding = tuple[str, str, str, str]
_OWNER = TypeAdapter(_Binding)
_BINDINGS = TypeAdapter[list[_Binding]](Annotated[list[_Binding], Field(min_length=1, max_length=16)])

LoadRow = tuple[str, str, _Amount, _Amount]  # pool, endpoint, requests, uncached prompt tokens
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Owed = Annotated[float, Field(allow_inf_nan=False)]
_Spent = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# For each budget: the limit, what is owed, and what the sender has charged since its last report.
BudgetRows = dict[str, tuple[_Count, _Owed, _Spent]]
# The sender's running requests, and the requests and tokens that they have reserved.
HeldRow = tuple[_Count, _Count, _Count]


class PrefixEvent(NamedTuple):
    """A prompt's blocks were sent to an endpoint, or are withdrawn because it did not compute them."""

    pool: str
    endpoint: str
    packed: bytes  # Blocks stay packed while they wait, which takes a fraction of the memory.
    withdrawn: bool
    parked: bool = False  # The conversation that ends in this block is being held, so its cache may go.

    @classmethod
    def of(
        cls, pool: str, endpoint: str, blocks: Sequence[int], *, withdrawn: bool, parked: bool = False
    ) -> "PrefixEvent":
        return cls(pool, endpoint, struct.pack(f"<{len(blocks)}Q", *blocks), withdrawn, parked)

    @property
    def blocks(self) -> Sequence[int]:
        return struct.unpack(f"<{len(self.packed) // _BLOCK_SIZE}Q", self.packed)


class Load(BaseModel):
    """All of one replica's load. With `leaving`, the replica is shutting down."""

    v: Literal[1]
    at: StoreTime
    load: list[LoadRow]
    leaving: bool = False


class LimitsReport(BaseModel):
    """What one replica holds of the keys' limits, and has charged to them."""

    v: Literal[1]
    at: StoreTime
    number: _Count  # It rises with each report of one sender.
    whole: bool  # The sender holds nothing of the keys that are left out.
    leaving: bool
    keys: dict[str, tuple[HeldRow, BudgetRows]]


class SavedBudgets(BaseModel):
    """One key's budgets, from the latest report."""

    at: StoreTime
    budgets: BudgetRows


class _EventsMessage(BaseModel):
    v: Literal[1]
    entries: list[tuple[Kind, _Key, StoreTime, Any]] = []
    prompts: list[tuple[str, str, str]] = []  # pool, endpoint, blocks
    # A row begins with the number of this message's prompts that came before it.
    withdrawn: list[tuple[_Amount, str, str, str]] = []
    parked: list[tuple[str, str, str]] = []


class _StoredValue(BaseModel):
    at: StoreTime
    value: Any


def write_load(rows: Sequence[LoadRow], at: int, leaving: bool) -> bytes:
    return orjson.dumps({"v": FORMAT, "at": at, "load": rows, "leaving": leaving})


def read_load(data: bytes) -> Load:
    return Load.model_validate_json(data)


def write_events(entries: Iterable[Entry], prefixes: Iterable[PrefixEvent], store: Store) -> bytes:
    prompts: list[tuple[str, str, str]] = []
    withdrawn: list[tuple[int, str, str, str]] = []
    parked: list[tuple[str, str, str]] = []
    for event in prefixes:
        row = (event.pool, event.endpoint, b64encode(event.packed).decode())
        if event.parked:
            parked.append(row)
        elif event.withdrawn:
            withdrawn.append((len(prompts), *row))
        else:
            prompts.append(row)
    message = {
        "v": FORMAT,
        "entries": [_entry_row(entry, store) for entry in entries],
        "prompts": prompts,
    }
    if withdrawn:
        message["withdrawn"] = withdrawn
    if parked:
        message["parked"] = parked
    return orjson.dumps(message)


def read_events(data: bytes, store: Store) -> tuple[list[Entry], list[PrefixEvent]]:
    """Gives the prefix events in the order in which they happened."""
    events = _EventsMessage.model_validate_json(data)
    entries = [
        _checked_entry(kind, bytes.fromhex(key), value, store.to_local_time(at))
        for kind, key, at, value in events.entries
    ]
    sent = [_prefix_event(*row, withdrawn=False) for row in events.prompts]
    return entries, _in_order(sent, events.withdrawn, events.parked)


def _in_order(
    sent: list[PrefixEvent],
    withdrawn: Sequence[tuple[int, str, str, str]],
    parked: Sequence[tuple[str, str, str]],
) -> list[PrefixEvent]:
    if not (withdrawn or parked):
        return sent
    # Parkings come first, since a held request may have been sent before the message was.
    prefixes = [_prefix_event(*row, withdrawn=False)._replace(parked=True) for row in parked]
    taken = 0
    for position, pool, endpoint, blocks in withdrawn:
        if not taken <= position <= len(sent):
            raise ValueError("a withdrawal's position is out of order")
        prefixes += sent[taken:position]
        prefixes.append(_prefix_event(pool, endpoint, blocks, withdrawn=True))
        taken = position
    return prefixes + sent[taken:]


def write_value(entry: Entry, at: int) -> bytes:
    return b'{"at":%d,"value":%b}' % (at, entry.value)


def read_value(kind: Kind, key: bytes, data: bytes, store: Store) -> Entry:
    stored = _StoredValue.model_validate_json(data)
    return _checked_entry(kind, key, stored.value, store.to_local_time(stored.at))


def _entry_row(entry: Entry, store: Store) -> tuple[Kind, str, int, orjson.Fragment]:
    return entry.kind, entry.key.hex(), store.to_shared_time(entry.written), orjson.Fragment(entry.value)


def _checked_entry(kind: Kind, key: bytes, value: object, written: float) -> Entry:
    checked = (_OWNER if kind == "response" else _BINDINGS).validate_python(value)
    return Entry(kind, key, orjson.dumps(checked), written)


def _prefix_event(pool: str, endpoint: str, blocks: str, *, withdrawn: bool) -> PrefixEvent:
    event = PrefixEvent(pool, endpoint, b64decode(blocks, validate=True), withdrawn)
    if len(event.packed) % _BLOCK_SIZE or len(event.packed) > _BLOCK_SIZE * _MAX_BLOCKS:
        raise ValueError("not a prompt's blocks")
    # Blocks out of order would enter the prefix index with negative sizes.
    if any(later <= earlier for later, earlier in pairwise(block & BLOCK_END for block in event.blocks)):
        raise ValueError("the blocks are not last first")
    return event
