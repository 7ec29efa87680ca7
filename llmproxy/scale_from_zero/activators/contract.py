"""What an activator promises."""

from typing import NamedTuple, Protocol

from llmproxy.fleet.pool import Pool
from llmproxy.upstream.connector import Connector


class ActivationTarget(NamedTuple):
    """What an activator acts on. Nothing in it comes from a client."""

    pool: Pool
    connector: Connector  # It carries the pool's key and CA.


class ActivationError(Exception):
    """Clients are shown `cause`. `detail` goes to the log alone. Neither holds a secret."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        self.cause = cause


class Activator(Protocol):
    """Calls never overlap. Each must end in bounded time, be idempotent, and fail with ActivationError.

    An activator that can tell that the back ends were started, before any is ready, also has the method
    `async is_up(target) -> bool`. One that can test its permissions without starting or stopping anything
    also has `async check(target)`, which raises ActivationError with the cause and the cure.
    """

    async def up(self, target: ActivationTarget) -> None:
        """Starts the back ends. It need not wait until they are ready."""

    async def down(self, target: ActivationTarget) -> None:
        """Stops the back ends."""
