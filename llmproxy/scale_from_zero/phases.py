"""The phases of a pool that scales from zero, and the status that its group reads.

From                    To                          When
starting                awake, unready or asleep    the first poll shows what is running
asleep                  queued                      a request arrives
queued                  waking                      its group has a place for it
waking                  awake                       an endpoint is up
waking                  unready                     `up` fails, or nothing comes up in time
awake                   unready                     every endpoint is lost
unready                 waking                      a request arrives
awake or unready        draining                    it is idle, or another pool displaces it
draining                stopping                    no replica has a request in flight on it
stopping                asleep                      `down` has ended
draining or stopping    awake or unready            the reason to stop has gone, or `down` fails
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
    UNREADY = "unready"  # The pool serves nothing, but may still hold its GPUs.
    DRAINING = "draining"
    STOPPING = "stopping"


@dataclass(eq=False)
class PoolStatus:
    """All that a pool's group knows of it. Only the pool's own controller and waiting room write here.

    Moments are on the monotonic clock.
    """

    notify: Callable[[], None]  # Makes the pool's controller take a step.
    group: str | None = None
    phase: Phase = Phase.STARTING
    awake_at: float = 0.0
    used_at: float = 0.0
    busy: bool = False  # Requests are waiting or running, from any replica or client.
    may_stop: bool = False  # A scale-down could safely begin now, if there were a reason for one.
    queued_since: float | None = None  # When it asked for a place in its group.
    max_queue_time: float = 0.0  # How long its requests can afford to wait for that place.
