"""How many workers `--workers` asks for."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llmproxy.config.errors import ConfigError

MAX_WORKERS = 64
# One dispatcher decides for all workers, so more than this many seldom gain. See docs/workers.md.
MAX_AUTO = 16
_ESCAPE = re.compile(r"\\([0-7]{3})")


def worker_count(text: str) -> int:
    text = text.strip().lower()
    if text == "auto":
        return min(usable_cpus(), MAX_AUTO)
    if re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= MAX_WORKERS:
        return int(text)
    fix = f"write a number from 1 to {MAX_WORKERS}, or auto"
    raise ConfigError(f"--workers (LLMPROXY_WORKERS): {text!r} is not a number of workers; {fix}")


def usable_cpus(proc: Path = Path("/proc/self")) -> int:
    """A quota is rounded down. Past it the kernel stops all workers, and so all streams, for a while."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = min(map(_quota, _cgroup_folders(proc)), default=math.inf)
    return max(int(min(allowed, quota)), 1)


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    """Yields the folders of our CPU cgroup and of those above it, since each can set a quota."""
    try:
        memberships = [line.split(":", 2) for line in _lines(proc / "cgroup")]
        mounts = _lines(proc / "mountinfo")
    except OSError:
        return  # Only Linux has cgroups.
    for mount in mounts:
        place, _, filesystem = mount.partition(" - ")
        kind = filesystem.partition(" ")[0]
        options = filesystem.rpartition(" ")[2].split(",")
        if not (kind == "cgroup2" or (kind == "cgroup" and "cpu" in options)):
            continue
        root, mount_point = (
            _ESCAPE.sub(lambda code: chr(int(code[1], 8)), each) for each in place.split()[3:5]
        )
        controller = "" if kind == "cgroup2" else "cpu"
        for _, controllers, path in memberships:
            if controller in controllers.split(","):
                # A container may see only its own part of the tree, which is then mounted as the whole.
                own = PurePosixPath(path)
                below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                yield from (Path(mount_point, folder) for folder in (below, *below.parents))


def _quota(folder: Path) -> float:
    """Gives CPUs. No limit is written `max` in version 2 of cgroups, and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()
