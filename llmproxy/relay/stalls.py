"""Bounds the memory that connections hold together while they wait for their clients."""

from typing import Protocol


class Stalled(Protocol):
    def drop(self) -> None:
        """Closes the connection, and frees at once what it holds."""


class Stalls:
    """Connections have no cap, so a limit on each would not bound their sum."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._sizes: dict[Stalled, int] = {}  # The longest stalled comes first.

    def set(self, connection: Stalled, size: int) -> None:
        """Counts what a connection holds now. Past the bound, those that stalled first are closed."""
        self._bytes += size - self._sizes.get(connection, 0)
        self._sizes[connection] = size
        while self._bytes > self._max_bytes and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            self.discard(oldest)
            oldest.drop()

    def discard(self, connection: Stalled) -> None:
        self._bytes -= self._sizes.pop(connection, 0)
