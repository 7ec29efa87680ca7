"""The longest that a full table of sessions holds the event loop, in CPU time: none of it ever waits."""

import gc
import json
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.growth.rig import KEY, Figure, Rig
from llmproxy.app.tuning import tune_collector
from llmproxy.config import schema
from llmproxy.sessions import Binding, Sessions, state_key

_SESSIONS = 1_000_000
# Binding goes on after the table is full, so that evictions and the resizes they cause are timed too.
_BINDS = 1_500_000
_TARGET_MS = 50


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    return await rig.run_in_subprocess(__name__, rig.scale)


def _milliseconds(step: Callable[[], object]) -> float:
    started = time.thread_time()
    step()
    return (time.thread_time() - started) * 1000


def _main(scale: int) -> list[Figure]:
    tune_collector()
    config = schema.Sessions(max_entries=_SESSIONS * scale)
    sessions = Sessions(config)
    binding = Binding("demo", "default", "demo", "10.0.0.1:8000")
    bind = max(
        _milliseconds(partial(sessions.bind, state_key("", str(number)), binding, [], False, 0, KEY))
        for number in range(_BINDS * scale)
    )
    held = len(sessions)
    collection = _milliseconds(gc.collect)
    sweeps = []
    # All sessions expire at once, which is the worst case.
    while len(sessions):
        sweeps.append(_milliseconds(partial(sessions.maps["session"].sweep, config.ttl + 1)))
    return [
        Figure("held", held),
        Figure("longest bind", bind, "ms", _TARGET_MS),
        Figure("longest sweep", max(sweeps), "ms", _TARGET_MS),
        Figure("full garbage collection", collection, "ms", _TARGET_MS),
    ]


if __name__ == "__main__":
    print(json.dumps(_main(int(sys.argv[1]))))
