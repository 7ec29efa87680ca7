"""Keeps the stored responses within `responses.max_storage`, at the cost of the keys that have the most."""

from llmproxy.conversations.records import SPACE
from llmproxy.storage import Storage

_BATCH = 500
_HEADROOM = 0.02  # Freeing more than is needed spares the next turns an eviction.


async def is_over(storage: Storage, limit: int) -> bool:
    return sum((await storage.sizes(SPACE)).values()) > limit


async def evict(storage: Storage, limit: int) -> None:
    """A key that has no more than an equal share of the room loses nothing."""
    while sum((sizes := await storage.sizes(SPACE)).values()) > limit:
        owner = max(sizes, key=sizes.__getitem__)
        excess = sum(sizes.values()) - limit * (1 - _HEADROOM)
        excess = min(excess, sizes[owner] - limit / len(sizes))
        names = []
        for record in await storage.oldest(SPACE, owner, _BATCH):
            if excess > 0:
                names.append(record.name)
                excess -= record.size
        if not names:
            return
        await storage.delete(SPACE, owner, names)
