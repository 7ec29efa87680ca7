"""Where a pool that scales from zero stands.

starting --> awake, unready or asleep, by what is found running
asleep --a request--> queued --a place in its group--> waking --an endpoint is up--> awake
awake --idle, or displaced--> draining --nothing in flight--> stopping --> asleep
waking --`up` fails, or nothing comes up--> unready <--every endpoint is lost-- awake
unready --a request--> waking; unready --idle, or displaced--> draining
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Phase(StrEnum):
    STARTING = "starting"
    ASLEEP = "asleep"
    QUEUED = "queued"
    WAKING = "waking"
    AWAKE = "awake"
    UNREADY = "unready"  # it serves nothing, but may hold its GPUs
    DRAINING = "draining"
    STOPPING = "stopping"


@dataclass(eq=False)
class Standing:
    """All that a pool's group knows of it. Only its own controller writes here."""

    notify: Callable[[], None]  # makes that controller look again
    group: str | None = None
    phase: Phase = Phase.STARTING
    awake_at: float = 0.0
    used_at: float = 0.0
    busy: bool = False
    may_stop: bool = False  # nothing of its own stands against a scale-down
    wanted_since: float | None = None  # since when it has asked for a place
    patience: float = 0.0  # how long its requests can spare for that
