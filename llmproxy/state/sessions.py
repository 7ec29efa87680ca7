"""Which endpoint a session is bound to, and which one holds a stored response."""

import asyncio
from collections.abc import Iterator
from hashlib import blake2b
from time import monotonic
from typing import Literal, NamedTuple, Protocol

import orjson

from llmproxy.config import schema
from llmproxy.state.expiring import ExpiringMap

# A session that uses several models, say for chat and for embeddings, has a binding for each.
_MAX_BINDINGS = 4
_SWEEP_INTERVAL = 0.5


class Binding(NamedTuple):
    model: str  # This is the name that the client uses.
    pool: str
    target: str
    endpoint: str


# A session id is "minted" from when the proxy makes it until a client first sends it back.
Kind = Literal["session", "minted", "response"]
EntryId = tuple[Kind, bytes]


class Entry(NamedTuple):
    kind: Kind
    key: bytes
    value: bytes  # It is JSON: a response's binding, or a list of a session's.
    written: float  # The moment is on this process's monotonic clock.

    @property
    def id(self) -> EntryId:
        return self.kind, self.key


class Replication(Protocol):
    """The link to the other workers and replicas."""

    def publish(self, entry: Entry) -> None:
        """Passes on an entry that this replica has written. It must not wait."""

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        """Learns what the others have told us, and fetches the entries with these keys if we lack them."""

    async def recall_owners(self, responses: list[bytes]) -> None: ...


def state_key(key_name: str, client_id: str) -> bytes:
    """Includes the client key's name, so that one key cannot reach another's sessions or responses."""
    return blake2b(f"{key_name}\0{client_id}".encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Sessions:
    def __init__(self, config: schema.Sessions) -> None:
        self.is_shared = False
        self._replication: Replication | None = None
        self._in_use = ExpiringMap(config.max_entries, config.ttl)
        # Most minted ids never come back. They are kept apart, so that they can only push out each other.
        self._minted = ExpiringMap(_minted_capacity(config), config.ttl)
        self._responses = ExpiringMap(config.max_entries, config.response_ttl)
        self.maps: dict[Kind, ExpiringMap] = {
            "response": self._responses,
            "session": self._in_use,
            "minted": self._minted,
        }

    def __len__(self) -> int:
        return len(self._in_use) + len(self._minted)

    def configure(self, config: schema.Sessions) -> None:
        self._in_use.ttl = config.ttl
        self._minted.ttl = config.ttl
        self._responses.ttl = config.response_ttl
        self._in_use.resize(config.max_entries)
        self._minted.resize(_minted_capacity(config))
        self._responses.resize(config.max_entries)

    def share(self, replication: Replication) -> None:
        self.is_shared = True
        self._replication = replication

    async def recall(self, key_name: str, session: str, response: str) -> None:
        """Comes before every routing decision, to learn what the others know. Either id may be empty."""
        if self._replication:
            await self._replication.recall(
                state_key(key_name, session) if session else None,
                state_key(key_name, response) if response else None,
            )

    async def recall_owners(self, responses: list[bytes]) -> None:
        """Fetches these responses' owners from the shared store, once, since most will not exist."""
        if self._replication and responses:
            await self._replication.recall_owners(responses)

    def merge(self, entry: Entry) -> None:
        """Takes in another replica's entry, unless ours is later."""
        kind, key, value, written = entry
        if written <= self.maps[kind].written(key):
            return
        if kind == "session":
            self._minted.discard(key)
        elif kind == "minted" and self._in_use.get(key, written):
            return  # A client has sent this id back since it was minted.
        self.maps[kind].put(key, value, written)

    def walk(self) -> Iterator[Entry]:
        """Yields all live entries. The sessions may be changed meanwhile."""
        for kind, entries in self.maps.items():
            for key in entries.walk():
                if value := entries.get(key, monotonic()):
                    yield Entry(kind, key, value, entries.written(key))

    def knows(self, session: bytes) -> bool:
        now = monotonic()
        return bool(self._in_use.get(session, now) or self._minted.get(session, now))

    def bindings(self, key: bytes, now: float) -> list[Binding]:
        """Gives the session's bindings, the latest first."""
        stored = self._in_use.get(key, now) or self._minted.get(key, now)
        return [Binding(*fields) for fields in orjson.loads(stored)] if stored else []

    def bind(
        self,
        key: bytes,
        binding: Binding,
        earlier: list[Binding],
        minted: bool,
        now: float,
        key_name: str = "",
    ) -> None:
        """Puts `binding` ahead of the `earlier` ones for other models."""
        others = [other for other in earlier if other.model != binding.model]
        bindings = [binding, *others][:_MAX_BINDINGS]
        value = orjson.dumps([tuple(each) for each in bindings])  # orjson refuses named tuples.
        if minted:
            self._minted.put(key, value, now, key_name)
        else:
            self._minted.discard(key)
            self._in_use.put(key, value, now, key_name)
        if self._replication:
            self._replication.publish(Entry("minted" if minted else "session", key, value, now))

    def response_owner(self, key: bytes, now: float) -> Binding | None:
        stored = self._responses.get(key, now)
        return Binding(*orjson.loads(stored)) if stored else None

    def set_response_owner(self, key: bytes, owner: Binding, now: float, key_name: str = "") -> None:
        value = orjson.dumps(tuple(owner))
        self._responses.put(key, value, now, key_name)
        if self._replication:
            self._replication.publish(Entry("response", key, value, now))

    async def sweep_forever(self) -> None:
        while True:
            for entries in self.maps.values():
                await asyncio.sleep(_SWEEP_INTERVAL / len(self.maps))
                entries.sweep(monotonic())


def _minted_capacity(config: schema.Sessions) -> int:
    return max(config.max_entries // 4, 1)
