"""Which endpoint a conversation belongs on, and who waits for each."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


def cache_home(request: Request, candidates: Sequence[Endpoint]) -> Endpoint | None:
    """The endpoint that has most of the request's own history. A place elsewhere is not worth its loss."""
    cache = request.pool.cache
    expected = cache.warmth(candidates, request.blocks).expected
    most = max(expected)
    half = request.prompt_tokens / 2
    if most > half and cache.history(candidates, request.blocks).own > half:
        return candidates[expected.index(most)]
    return None


class HomeLines:
    """The requests that wait for a place on one particular endpoint, and since when."""

    def __init__(self) -> None:
        self._home_of: dict[Request, Endpoint] = {}
        self._joined_at: dict[Endpoint, dict[Request, float]] = {}  # The oldest comes first.

    def place(self, request: Request, home: Endpoint | None, now: float) -> None:
        """A request keeps its place for as long as its home stays the same."""
        if self._home_of.get(request) is home:
            return
        self.remove(request)
        if home:
            self._home_of[request] = home
            self._joined_at.setdefault(home, {})[request] = now

    def remove(self, request: Request) -> None:
        if home := self._home_of.pop(request, None):
            del self._joined_at[home][request]
            if not self._joined_at[home]:
                del self._joined_at[home]

    def longest_wait(self, home: Endpoint, now: float) -> float:
        line = self._joined_at.get(home)
        return now - next(iter(line.values())) if line else 0.0
