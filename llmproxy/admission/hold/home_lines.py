"""The requests that wait for a place on one particular endpoint, and since when."""

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


class HomeLines:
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
