"""The proxy as a process: its start, its signals and its exit."""

import asyncio
import signal
import sys

import uvloop

from llmproxy.app.init import is_first_process, leave_init_behind
from llmproxy.app.plan import Plan, load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.app.reloader import Reloader
from llmproxy.app.signals import StopSignals
from llmproxy.app.tuning import raise_file_limit, tune_collector
from llmproxy.config.loading import ConfigSource
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs


def serve(source: ConfigSource, workers: int = 1) -> None:
    # SIGHUP asks for a reload, so it must not kill the process before the loop has a handler for it.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if is_first_process():
        leave_init_behind()
    reloader = Reloader(source)
    plan = load_plan(source)
    logs = Logs(sys.stderr)
    raise_file_limit()
    tune_collector()
    logs.start()
    try:
        uvloop.run(_run(plan, workers, logs, reloader))
    finally:
        logs.stop()


async def _run(plan: Plan, workers: int, logs: Logs, reloader: Reloader) -> None:
    signals = StopSignals()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request_reload)
    proxy = Proxy(plan, logs, workers)
    await proxy.start()
    tasks = Tasks()
    tasks.keep_running(lambda: reloader.run(proxy.reload, proxy.recorder.counts))
    try:
        await signals.drain_when_told(proxy.drain)
    finally:
        await tasks.close()
        await proxy.close()
