"""What a supervisor hands to a worker. Only these two processes can read or write it, so it is pickled."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from llmproxy.app.plan import Plan, load_plan
from llmproxy.config.loading import ConfigSource
from llmproxy.config.schema import Config
from llmproxy.config.values import Address
from llmproxy.state.local_bus import Wiring


class Report(bytes, Enum):
    """What a worker writes on its channel. In the other direction, each byte carries a connection."""

    ALIVE = b"."
    STARTED = b"s"  # It answers questions, and can take connections.
    POLLED = b"p"  # It knows the back ends.
    DRAINING = b"d"
    CLOSED = b"x"  # It takes no more connections.


@dataclass(frozen=True)
class _LoadedSource(ConfigSource):
    config: Config = field(kw_only=True)
    base: Path = field(kw_only=True)

    @property
    def folder(self) -> Path:
        return self.base

    def load(self) -> Config:
        return self.config


@dataclass(frozen=True)
class Settings:
    """The config as the supervisor read it. Workers never read the file, which may have changed since."""

    config: Config
    path: Path | None
    folder: Path  # Where relative paths start. The working directory may have been removed since.

    def plan(self) -> Plan:
        """Raises ConfigError, if a certificate or a plugin can no longer be loaded. It blocks."""
        return load_plan(_LoadedSource(self.path, config=self.config, base=self.folder))


@dataclass(frozen=True)
class Launch:
    settings: Settings
    member: str
    slot: int
    address: Address
    is_replacement: bool
    had_keys: bool  # Whether an earlier config had client keys.
    # The rest are descriptors that the worker inherits.
    wiring: Wiring
    channel: int
    lifeline: int  # A pipe that nobody writes to. It ends when the supervisor does.
    admin_socket: int | None

    @property
    def descriptors(self) -> list[int]:
        admin = [] if self.admin_socket is None else [self.admin_socket]
        return [*self.wiring.descriptors, self.channel, self.lifeline, *admin]
