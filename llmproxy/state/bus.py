"""How the processes of one deployment tell each other things: they publish on topics, and follow them.

A bus does not know what its messages mean. `StoreBus` carries them between replicas through Valkey, and
`LocalBus` between the workers of one machine. A process that has both publishes the same messages on each.
"""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class BusDown(Exception):
    """What was to be sent may or may not have been."""


class Topic(NamedTuple):
    name: str
    # A new follower is given the latest messages, up to this size in all. With 0 it gets a few hundred.
    kept_bytes: int = 0
    # Nobody waits for these messages, so the bus may let them gather for a moment.
    is_batched: bool = False
    # A message replaces the earlier ones of its sender, so the bus may skip those.
    is_snapshot: bool = False


class Message(NamedTuple):
    topic: Topic
    sender: str
    data: bytes
    is_history: bool  # It was published before we began to follow.


class Subscription(Protocol):
    caught_up: asyncio.Event  # It is set once the history has been delivered.

    def cancel(self) -> None: ...


class Bus(Protocol):
    member: str  # This process's id, which is the sender of what it publishes.
    is_local: bool

    @property
    def up(self) -> bool: ...

    async def until_up(self) -> None: ...

    async def publish(self, *messages: tuple[Topic, bytes]) -> None:
        """Raises BusDown if that fails."""

    def follow(
        self,
        topics: Sequence[Topic],
        receive: Callable[[Message], None],
        on_gap: Callable[[], None] | None = None,
    ) -> Subscription:
        """All followers get a topic's messages in one order, and that includes their own.

        `on_gap` is called when messages were dropped before we had read them.
        """

    def to_shared_time(self, moment: float) -> int:
        """Converts from our monotonic clock to microseconds on a clock that all on this bus share."""

    def to_local_time(self, shared_time: int) -> float:
        """Reverses `to_shared_time`, but never gives a moment in the future."""


def new_member_id() -> str:
    """Makes the id of a supervisor, or of a process without workers."""
    return f"{secrets.token_hex(8)}-0"


def worker_id(supervisor: str, serial: int) -> str:
    return f"{replica_of(supervisor)}-{serial}"


def replica_of(member: str) -> str:
    """Gives what the ids of a supervisor and its workers have in common."""
    return member.partition("-")[0]


def supervisor_of(worker: str) -> str:
    return worker_id(worker, 0)


def serial_of(worker: str) -> int:
    """Workers are numbered from 1 in the order of their starts."""
    return int(worker.partition("-")[2])


def has_group(member: str) -> bool:
    """The ids of releases from before `Group` have no serial."""
    return "-" in member


def is_echo(bus: Bus, message: Message) -> bool:
    """Whether the message is our own, or a copy of one that another worker has sent us on the local bus."""
    if bus.is_local:
        return message.sender == bus.member
    return replica_of(message.sender) == replica_of(bus.member)
