"""Which endpoint a session is bound to, and which one holds a stored response."""

import asyncio
from collections.abc import Callable
from hashlib import blake2b
from time import monotonic
from typing import Literal, NamedTuple, Protocol

import orjson

from llmproxy.clock import Clock
from llmproxy.config import schema
from llmproxy.sessions.expiring import ExpiringMap

# A session that uses several models, say for chat and for embeddings, has a binding for each.
_MAX_BINDINGS = 4
_SWEEP_INTERVAL = 0.5


class Binding(NamedTuple):
    """Where the requests for one model go."""

    model: str  # This is the name that the client uses.
    pool: str
    target: str
    endpoint: str


# A session id is "minted" from when the proxy makes it until a client first sends it back.
Kind = Literal["session", "minted", "response"]
EntryId = tuple[Kind, bytes]


class Entry(NamedTuple):
    """A session or a response's owner, in the form in which it is stored."""

    kind: Kind
    key: bytes
    value: bytes  # It is JSON: a response's binding, or a list of a session's.
    written: float  # The moment is on this process's monotonic clock.

    @property
    def id(self) -> EntryId:
        return self.kind, self.key


class Archive(Protocol):
    """A place outside this process that may have entries which we lack. It hands them to `Sessions.merge`.

    Its methods return within a time limit, whether or not they have found anything.
    """

    async def recall(self, session: bytes | None, response: bytes | None) -> None:
        """Looks for the entries that a request names, and allows for their being on their way."""


def state_key(key_name: str, client_id: str) -> bytes:
    """Gives the digest of an id. It covers the client key's name, so no key reaches another's entries."""
    return blake2b(f"{key_name}\0{client_id}".encode("utf-8", "surrogatepass"), digest_size=16).digest()


class Sessions:
    """The bindings of sessions and the owners of responses, each bounded in number and in age."""

    def __init__(self, config: schema.Sessions, clock: Clock = monotonic) -> None:
        self.clock = clock
        self.archive: Archive | None = None
        self.on_write: Callable[[Entry], None] | None = None  # It is not called for a merged entry.
        self.on_owner: Callable[[Entry], None] | None = None  # The same, for responses alone.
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

    @property
    def is_shared(self) -> bool:
        """Whether there is an archive. Without one, `recall` does nothing."""
        return self.archive is not None

    async def recall(self, key_name: str, session: str, response: str) -> None:
        """Fetches a request's session and response from the archive, if we lack them. Either may be empty."""
        if self.archive:
            await self.archive.recall(*_keys_of(key_name, session, response))

    def missing(self, session: bytes | None, response: bytes | None) -> list[EntryId]:
        """Gives the entries to look for, if this session or this response is unknown here."""
        now = self.clock()
        missing: list[EntryId] = []
        if session and not (self._in_use.get(session, now) or self._minted.get(session, now)):
            missing += [("session", session), ("minted", session)]
        if response and not self._responses.get(response, now):
            missing.append(("response", response))
        return missing

    def merge(self, entry: Entry) -> None:
        """Takes in an entry that was written elsewhere, unless ours is later."""
        kind, key, value, written = entry
        if written <= self.maps[kind].written(key):
            return
        if kind == "session":
            self._minted.discard(key)
        elif kind == "minted" and self._in_use.get(key, written):
            return  # A client has sent this id back since it was minted.
        self.maps[kind].put(key, value, written)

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
        if self.on_write:
            self.on_write(Entry("minted" if minted else "session", key, value, now))

    def response_owner(self, key: bytes, now: float) -> Binding | None:
        stored = self._responses.get(key, now)
        return Binding(*orjson.loads(stored)) if stored else None

    def set_response_owner(self, key: bytes, owner: Binding, now: float, key_name: str = "") -> None:
        value = orjson.dumps(tuple(owner))
        self._responses.put(key, value, now, key_name)
        if self.on_write:
            self.on_write(Entry("response", key, value, now))
        if self.on_owner:
            self.on_owner(Entry("response", key, value, now))

    async def sweep_forever(self) -> None:
        while True:
            for entries in self.maps.values():
                await asyncio.sleep(_SWEEP_INTERVAL / len(self.maps))
                entries.sweep(self.clock())


def _keys_of(key_name: str, session: str, response: str) -> tuple[bytes | None, bytes | None]:
    return (
        state_key(key_name, session) if session else None,
        state_key(key_name, response) if response else None,
    )


def _minted_capacity(config: schema.Sessions) -> int:
    return max(config.max_entries // 4, 1)
