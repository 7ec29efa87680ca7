"""Stores, finds and deletes responses. `records.py` describes how they are laid out."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import pairwise
from weakref import WeakValueDictionary

import orjson

from llmproxy.config import schema
from llmproxy.conversations import room
from llmproxy.conversations.records import (
    SPACE,
    Response,
    Segment,
    item_name,
    response_name,
    segment_name,
    users_name,
)
from llmproxy.protocol.errors import Refused, quoted
from llmproxy.protocol.turns import History, Items, Turn, too_long
from llmproxy.storage import Storage

_FETCHED_AT_ONCE = 32
_LIKELY_PLACES = 8  # Most turns add fewer items than this.
# A segment with more users than this, or whose list has expired, stays until it expires itself.
_MAX_USERS = 16

Chain = dict[str, Segment]  # The segments of a conversation by their names, in order.


class Conversations:
    """An `owner` is a client key's name. Every method may raise `StorageError`."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._locks = WeakValueDictionary[tuple[str, str], asyncio.Lock]()
        self._evicting = asyncio.Lock()

    async def response(self, owner: str, response_id: str) -> Response | None:
        [value] = await self._storage.get(SPACE, owner, [response_name(response_id)])
        return Response.decode(value) if value else None

    async def history(self, owner: str, response_id: str) -> History | None:
        response = await self.response(owner, response_id)
        if response is None or (chain := await self._chain(owner, response.segment)) is None:
            return None
        items = b"".join(segment.items for segment in chain.values())
        return History(items, response.input_size, response.model, {})

    async def items(self, owner: str, ids: Sequence[str], largest: int) -> dict[str, bytes]:
        """Raises `Refused` if one is missing, or if more than `largest` bytes would have to be read."""
        names = list(map(item_name, ids))
        sizes = dict(map(orjson.loads, (await self._get(owner, names)).values()))
        if sum(sizes.values()) > largest:
            raise too_long(largest)
        segments = (await self._segments(owner, list(sizes))).values()
        found = {
            name: each.items[start:end] for each in segments for name, (start, end) in each.spans.items()
        }
        for item_id, name in zip(ids, names, strict=True):
            if name not in found:
                raise Refused(404, "item_not_found", f"The item {quoted(item_id)} is in no stored response.")
        return {item_id: found[name] for item_id, name in zip(ids, names, strict=True)}

    async def keep(self, owner: str, turn: Turn, config: schema.Responses) -> bool:
        """Says whether the response is stored. It is not if it does not fit into its key's share."""
        if len(turn.input.data) + len(turn.output.data) + len(turn.response) > config.max_storage:
            return False
        while not await self._write(owner, turn, await self._known_start(owner, turn.input), config.keep):
            pass  # The end of its history was deleted meanwhile, so it brings more of that itself.
        if not await room.is_over(self._storage, config.max_storage):
            return True
        async with self._evicting:
            await room.evict(self._storage, config.max_storage)
        return await self.response(owner, turn.id) is not None

    async def delete(self, owner: str, response_id: str, keep: float) -> bool:
        """Says whether there was such a response. Its items go too, unless another response needs them."""
        if (response := await self.response(owner, response_id)) is None:
            return False
        user, name = response_name(response_id), response.segment
        await self._storage.delete(SPACE, owner, [user])
        while name:
            async with self._locked(owner, [name]):
                value, listed = await self._storage.get(SPACE, owner, [name, users_name(name)])
                if not (value and listed):
                    break
                if users := [each for each in listed.decode().split() if each != user]:
                    await self._storage.put(SPACE, owner, {users_name(name): " ".join(users).encode()}, keep)
                    break
                segment = Segment.decode(value)
                await self._storage.delete(SPACE, owner, [name, users_name(name), *segment.spans])
            user, name = name, segment.parent
        return True

    async def _known_start(self, owner: str, items: Items) -> Chain:
        """Finds the longest stored conversation that these items begin with."""
        names = [segment_name(place.digest) for place in reversed(items.places)]
        for some in (names[:_LIKELY_PLACES], names[_LIKELY_PLACES:]):
            if found := await self._segments(owner, some):
                return await self._chain(owner, next(iter(found)), found) or {}
        return {}

    async def _write(self, owner: str, turn: Turn, chain: Chain, keep: float) -> bool:
        """Adds what `chain` lacks of the turn. It writes nothing if the chain's end has gone."""
        path, known = list(chain), sum(len(segment.items) for segment in chain.values())
        # The input ends a segment, since a client that sends its history again rewrites the output in it.
        parts = {
            segment_name(part.digest): part for part in (turn.input.after(known), turn.output) if part.data
        }
        touched, own_name = [*path[-1:], *parts], response_name(turn.id)
        item_names = [item_name(place.id) for part in parts.values() for place in part.places]
        async with self._locked(owner, touched):
            stored = await self._get(owner, [*touched, *map(users_name, touched), *item_names])
            if path and path[-1] not in stored:
                return False
            values: dict[str, bytes] = {}
            for name, part in parts.items():
                values |= _segment_records(name, path, part, stored | values)
                path.append(name)
            for name, user in pairwise([*touched, own_name]):
                listed = stored.get(users_name(name), b"").split()
                if listed or name not in stored:
                    users = {*listed, user.encode()}
                    values[users_name(name)] = b" ".join(users) if len(users) <= _MAX_USERS else b""
            response = Response(path[-1] if path else "", len(turn.input.data), turn.model, turn.response)
            values[own_name] = response.encode()
            await self._storage.put(SPACE, owner, values, keep, renew=list(chain))
        return True

    async def _chain(self, owner: str, name: str, fetched: Chain | None = None) -> Chain | None:
        """Gives the conversation that ends with this segment, or None if a part of it is missing."""
        fetched, wanted = fetched or {}, [name]
        backwards: Chain = {}
        while name:
            if name not in fetched:
                fetched |= await self._segments(owner, [each for each in wanted if each not in fetched])
            if (segment := fetched.get(name)) is None:
                return None
            backwards[name] = segment
            name, wanted = segment.parent, segment.before
        return dict(reversed(backwards.items()))

    async def _segments(self, owner: str, names: list[str]) -> Chain:
        return {name: Segment.decode(value) for name, value in (await self._get(owner, names)).items()}

    async def _get(self, owner: str, names: list[str]) -> dict[str, bytes]:
        """Gives those that exist, in the same order."""
        values = await self._storage.get(SPACE, owner, names) if names else []
        return {name: value for name, value in zip(names, values, strict=True) if value}

    @asynccontextmanager
    async def _locked(self, owner: str, segments: list[str]) -> AsyncIterator[None]:
        """Guards the lists of their users. All callers name them in the order of the conversation."""
        async with AsyncExitStack() as held:
            for name in segments:
                await held.enter_async_context(self._locks.setdefault((owner, name), asyncio.Lock()))
            yield


def _segment_records(name: str, path: list[str], part: Items, stored: dict[str, bytes]) -> dict[str, bytes]:
    """An item's record goes on leading to the first segment that had the item."""
    spans = {
        item: [place.start, place.end]
        for place in part.places
        if (item := item_name(place.id)) not in stored or orjson.loads(stored[item])[0] == name
    }
    # Each list reaches back to a segment whose own list is full.
    before = path[-(len(path) % _FETCHED_AT_ONCE or _FETCHED_AT_ONCE) :]
    value = Segment(before, spans, part.data).encode()
    return dict.fromkeys(spans, orjson.dumps([name, len(value)])) | {name: value}
