"""What an activator promises."""

from typing import NamedTuple, Protocol

from llmproxy.fleet.pool import Pool
from llmproxy.upstream.connector import Connector


class Site(NamedTuple):
    """What an activator acts on. Nothing in it comes from a client."""

    pool: Pool
    connector: Connector  # carries the pool's key and CA


class ActivationError(Exception):
    """Clients are shown `cause`. `detail` goes to the log alone. Neither holds a secret."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        self.cause = cause


class Activator(Protocol):
    """Calls never overlap. Each ends in bounded time, may be repeated, and fails with ActivationError.

    One that can tell that back ends were started, before any is ready, adds `async is_up(site) -> bool`.
    """

    async def up(self, site: Site) -> None:
        """Starts the back ends. It need not wait until they are ready."""

    async def down(self, site: Site) -> None:
        """Stops them."""
