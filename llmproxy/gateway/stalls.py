"""Bounds the memory that connections hold together while they wait for their clients."""

import asyncio


class Stalls:
    """Connections have no cap, so a limit on each would not bound their sum."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._sizes: dict[asyncio.Transport, int] = {}  # The longest stalled comes first.

    def set(self, transport: asyncio.Transport, size: int) -> None:
        """Counts what a connection holds now. Past the bound, those that stalled first are closed."""
        self._bytes += size - self._sizes.get(transport, 0)
        self._sizes[transport] = size
        while self._bytes > self._max_bytes and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            self.discard(oldest)
            oldest.abort()

    def discard(self, transport: asyncio.Transport) -> None:
        self._bytes -= self._sizes.pop(transport, 0)
