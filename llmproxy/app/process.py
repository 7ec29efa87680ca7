"""The proxy as a process: its limits, its signals and its exit."""

import asyncio
import gc
import resource
import signal
import sys
from contextlib import suppress

import uvloop

from llmproxy.app.plan import Plan, load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.app.reloader import Reloader
from llmproxy.config.loading import ConfigSource
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs

_MAX_FILES = 2**20
_MAX_FILES_ON_MACOS = 10_240
_GC_THRESHOLD = 10_000


def serve(source: ConfigSource) -> None:
    # SIGHUP asks for a reload, so it must not kill the process before the loop has a handler for it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    reloader = Reloader(source)
    plan = load_plan(source)
    logs = Logs(sys.stderr)
    raise_file_limit()
    tune_collector()
    logs.start()
    try:
        uvloop.run(_run(plan, logs, reloader))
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
    loop = asyncio.get_running_loop()
    # The first signal starts the drain and the second cuts it short, so further ones need no room.
    stop_signals = asyncio.Queue[int](maxsize=2)

    def on_stop_signal(number: int) -> None:
        with suppress(asyncio.QueueFull):
            stop_signals.put_nowait(number)

    loop.add_signal_handler(signal.SIGHUP, reloader.request_reload)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_stop_signal, number)
    proxy = Proxy(plan, logs)
    await proxy.start()
    tasks = Tasks()
    tasks.keep_running(lambda: reloader.run(proxy))
    try:
        first_signal = await stop_signals.get()
        # Ctrl-C comes from a person, not from behind a load balancer, so it needs no grace period.
        drain = asyncio.create_task(proxy.drain(grace=first_signal == signal.SIGTERM))
        second_signal = asyncio.create_task(stop_signals.get())
        _, pending = await asyncio.wait([drain, second_signal], return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    finally:
        await tasks.close()
        await proxy.close()
