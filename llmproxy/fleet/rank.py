"""One data-parallel rank of a server that has several behind its port."""

from typing import TYPE_CHECKING, Any

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.prefill import Pace


class Rank(Endpoint):
    """A rank, with its own cache, gauges and load. All else is its server's: name, health, `in_flight`."""

    def __init__(self, server: Endpoint, rank: int, peers: Pace) -> None:
        self._server = server
        self.rank = rank
        self.ranks = ()
        self._start_engine(peers)

    @property
    def server(self) -> Endpoint:
        return self._server

    @property
    def engine_name(self) -> str:
        return f"{self.server.name}#{self.rank}"

    if not TYPE_CHECKING:  # A type checker must go on reporting misspelled attributes.

        def __getattr__(self, name: str) -> Any:
            return getattr(self._server, name)
