"""The settings of a process that serves requests."""

import gc
import resource
from contextlib import suppress

_MAX_FILES = 2**20
_MAX_FILES_ON_MACOS = 10_240
_GC_THRESHOLD = 10_000


def tune_collector() -> None:
    """Makes garbage collections rare, as what is loaded by now lives for ever and requests make no cycles."""
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def raise_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = _MAX_FILES if hard == resource.RLIM_INFINITY else hard
    # macOS can refuse a limit that is within the hard one, so a lower one is tried next.
    for wanted in (highest, _MAX_FILES_ON_MACOS):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            return
