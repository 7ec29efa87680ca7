"""The one table of which other replicas are alive."""

import asyncio
from collections.abc import Callable, Iterator
from time import monotonic

LIFETIME = 3.0
_MAX_MEMBERS = 1024
_EXPIRY_INTERVAL = 0.25


class Members:
    """The names of the replicas that were heard from within `LIFETIME`, and have not said goodbye.

    Any heartbeat is a sign of life. A part that keeps something for each member drops it in `on_leave`.
    """

    def __init__(self) -> None:
        self.on_leave: list[Callable[[str], None]] = []
        self._heard_at: dict[str, float] = {}
        # Streams are read independently, so a replica's last messages can arrive after its goodbye.
        self._left_at: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._heard_at

    def __iter__(self) -> Iterator[str]:
        return iter(self._heard_at)

    def __len__(self) -> int:
        return len(self._heard_at)

    def heard_from(self, name: str, sent_at: float) -> None:
        if name in self._heard_at:
            self._heard_at[name] = max(self._heard_at[name], sent_at)
        elif is_recent(sent_at) and name not in self._left_at and len(self) < _MAX_MEMBERS:
            self._heard_at[name] = sent_at

    def said_goodbye(self, name: str) -> None:
        if len(self._left_at) < _MAX_MEMBERS:
            self._left_at[name] = monotonic()
        self._remove(name)

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_INTERVAL)
            self._left_at = {name: at for name, at in self._left_at.items() if is_recent(at)}
            for name in [name for name, at in self._heard_at.items() if not is_recent(at)]:
                self._remove(name)

    def _remove(self, name: str) -> None:
        if self._heard_at.pop(name, None) is not None:
            for callback in self.on_leave:
                callback(name)


def is_recent(moment: float) -> bool:
    return moment > monotonic() - LIFETIME
