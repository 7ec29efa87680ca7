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

_MOST_FILES = 2**20
_MOST_FILES_ON_MACOS = 10_240
_YOUNG_OBJECTS = 10_000


def serve(source: ConfigSource) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the loop takes it: a reload must never kill
    reloader, plan, logs = Reloader(source), load_plan(source), Logs(sys.stderr)
    raise_file_limit()
    tune_collector()
    logs.start()
    try:
        uvloop.run(_run(plan, logs, reloader))
    finally:
        logs.stop()


def tune_collector() -> None:
    """What is loaded by now lives for ever, and requests make no cycles: collections can be rare."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def raise_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard if hard != resource.RLIM_INFINITY else _MOST_FILES, _MOST_FILES_ON_MACOS):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            return


async def _run(plan: Plan, logs: Logs, reloader: Reloader) -> None:
    loop, signals, tasks = asyncio.get_running_loop(), asyncio.Queue[int](maxsize=2), Tasks()

    def received(number: int) -> None:
        with suppress(asyncio.QueueFull):
            signals.put_nowait(number)

    loop.add_signal_handler(signal.SIGHUP, reloader.ask)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, received, number)
    proxy = Proxy(plan, logs)
    await proxy.start()
    tasks.keep_running(lambda: reloader.run(proxy))
    try:
        # Ctrl-C comes from a person, not from behind a load balancer, so it needs no grace period.
        grace = await signals.get() == signal.SIGTERM
        waits = [asyncio.create_task(proxy.drain(grace)), asyncio.create_task(signals.get())]
        for unfinished in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[1]:
            unfinished.cancel()
    finally:
        await tasks.close()
        await proxy.close()
