"""Shares out the process's file descriptors, so that no one use of them can starve the others.

The kernel always gives the lowest free number. So a new descriptor's number tells how many are in use at
least, and nothing has to be counted.
"""

import asyncio
import errno
import logging
import math
import resource
import socket
from enum import Enum
from time import monotonic
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)

OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_HIGHEST_LIMIT = 2**30
_MAX_RESERVE = 256
_RETRY_DELAY = 5.0
# A shortage is logged again only after this long without one.
_QUIET_PERIOD = 600.0
_last_short: dict[str, float] = {}  # by consequence
_poll_turns = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


class Use(Enum):
    """What a descriptor is for. The admin listener, files and the store may take any that are left."""

    IDLE_POLL = "a connection that is kept for the next poll"
    OPTIONAL = "something that the proxy can do without, such as a connection kept for the next request"
    REQUEST = "a client's connection, or one that its request needs"
    POLL = "a poll that is under way"


def limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _HIGHEST_LIMIT if soft == resource.RLIM_INFINITY else soft


def allows(use: Use, descriptor: int) -> bool:
    """Whether a descriptor that was just opened may be put to this use."""
    total = limit()
    reserve = min(total // 8, _MAX_RESERVE)
    match use:
        case Use.IDLE_POLL:
            return descriptor < total // 4
        case Use.OPTIONAL:
            return descriptor < total // 2
        case Use.REQUEST:
            return descriptor < total - reserve
        case Use.POLL:
            return descriptor < total - reserve // 2


def has_room(use: Use) -> bool:
    """Whether the next descriptor may be put to this use."""
    try:
        with socket.socket(socket.AF_UNIX) as trial:
            return allows(use, trial.fileno())
    except OSError as error:
        return error.errno not in OUR_LIMITS


def poll_turn() -> asyncio.Semaphore:
    """A poll holds this while it is under way. All polls together get an eighth of the descriptors."""
    loop = asyncio.get_running_loop()
    if (turns := _poll_turns.get(loop)) is None:
        turns = _poll_turns[loop] = asyncio.Semaphore(limit() // 8)
    if turns.locked():
        report_shortage("polls of endpoints take turns")
    return turns


async def until_room(use: Use, consequence: str) -> None:
    while not has_room(use):
        report_shortage(consequence)
        await asyncio.sleep(_RETRY_DELAY)


def report_shortage(consequence: str) -> None:
    """Warns once for each spell of shortage. `consequence` is a constant."""
    now = monotonic()
    if now - _last_short.get(consequence, -math.inf) > _QUIET_PERIOD:
        log.warning(
            "File descriptors are short, so %s. Raise the limit of %d (ulimit -n, or LimitNOFILE in systemd)",
            consequence,
            limit(),
        )
    _last_short[consequence] = now
