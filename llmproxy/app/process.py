"""The proxy as a process: its limits, its signals and its exit."""

import asyncio
import gc
import resource
import signal
import sys
from contextlib import suppress

import uvloop

from llmproxy.app.init import is_first_process, leave_init_behind
from llmproxy.app.plan import Plan, load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.app.reloader import Reloader
from llmproxy.app.signals import StopSignals
from llmproxy.config.loading import ConfigSource
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs

_MAX_FILES = 2**20
_MAX_FILES_ON_MACOS = 10_240
_GC_THRESHOLD = 10_000


def serve(source: ConfigSource, workers: int = 1) -> None:
    # SIGHUP asks for a reload, so it must not kill the process before the loop has a handler for it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if is_first_process() and workers == 1:
        leave_init_behind()  # A supervisor reaps orphans itself.
    reloader = Reloader(source)
    plan = load_plan(source)
    logs = Logs(sys.stderr)
    raise_file_limit()
    tune_collector()
    logs.start()
    try:
        if workers == 1:
            uvloop.run(_run(plan, logs, reloader))
        else:
            from llmproxy.app.workers.supervisor import supervise

            uvloop.run(supervise(plan, source, workers, logs, reloader))
    finally:
        logs.stop()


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


async def _run(plan: Plan, logs: Logs, reloader: Reloader) -> None:
    signals = StopSignals()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request_reload)
    proxy = Proxy(plan, logs)
    await proxy.start()
    tasks = Tasks()
    tasks.keep_running(lambda: reloader.run(proxy.reload, proxy.recorder.counts))
    try:
        await signals.drain_when_told(proxy.drain)
    finally:
        await tasks.close()
        await proxy.close()
