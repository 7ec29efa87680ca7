"""The settings that a pool is scaled by. They are the plugin's parameters: see docs/scale-from-zero.md."""

from dataclasses import dataclass

from llmproxy.scale_from_zero.activators.contract import Activator


@dataclass(frozen=True)
class Policy:
    wait: float  # How long a request may wait for the pool, in seconds.
    idle: float  # How long an unused pool stays awake, in seconds.
    activator: Activator | None  # With none, something else scales the pool, and requests only wait.
    group: str | None
