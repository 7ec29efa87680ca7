"""One worker: a whole proxy, whose connections, config and orders come from the supervisor."""

import asyncio
import os
import pickle
import signal
import socket
import sys
import threading
import zlib

import uvloop

from llmproxy.app.plan import Plan
from llmproxy.app.process import tune_collector
from llmproxy.app.proxy import Proxy, Seat
from llmproxy.app.signals import first_of
from llmproxy.app.workers.channel import Channel
from llmproxy.app.workers.launch import Launch, Report
from llmproxy.app.workers.reloads import WorkerReloads
from llmproxy.config.errors import ConfigError
from llmproxy.errors import CommandError
from llmproxy.state.local_bus import LocalBus
from llmproxy.state.machine import Machine
from llmproxy.telemetry.logs import Logs, mark_repeatable

# A service manager may send SIGTERM to every process, and the supervisor then passes on its own. So a second
# one does not cut a worker's drain short, as it would the gateway's. This signal does.
STOP_NOW = signal.SIGUSR2
_TOTALS_TIMEOUT = 10.0


def main(descriptor: int) -> int:
    signal.signal(signal.SIGHUP, lambda *_: None)  # Activators' commands would inherit SIG_IGN.
    with open(descriptor, "rb") as file:
        launch: Launch = pickle.load(file)
    for inherited in launch.descriptors:
        os.set_inheritable(inherited, False)
    threading.Thread(target=_end_with_supervisor, args=(launch.lifeline,), daemon=True).start()
    logs = Logs(sys.stderr, marks_repeatable=True)
    logs.is_quiet = launch.is_replacement  # What it finds as it starts is no news.
    logs.start()
    try:
        plan = launch.settings.plan()
        tune_collector()
        uvloop.run(_run(launch, plan, logs))
    except (CommandError, ConfigError) as error:
        for line in str(error).splitlines():
            print(mark_repeatable(line, f"llmproxy: {line}"), file=sys.stderr)
        return 1
    finally:
        logs.stop()
    return 0


def _end_with_supervisor(lifeline: int) -> None:
    """It is a thread, so that it works even if the event loop is stuck."""
    os.read(lifeline, 1)
    os._exit(1)


async def _run(launch: Launch, plan: Plan, logs: Logs) -> None:
    await Worker(launch, plan, logs).run()


class Worker:
    def __init__(self, launch: Launch, plan: Plan, logs: Logs) -> None:
        self._logs = logs
        self._channel = Channel(launch.channel, launch.address)
        self._machine = Machine(LocalBus(launch.wiring, launch.slot, launch.member))
        admin_socket = None if launch.admin_socket is None else socket.socket(fileno=launch.admin_socket)
        self._proxy = Proxy(
            plan, logs, Seat(self._machine, self._channel, admin_socket, self._until_all_polled)
        )
        self._proxy.gateway.keyring.had_keys = launch.had_keys
        self._proxy.recorder.render = self._render_totals
        self._totals = b""
        self._reloads = WorkerReloads(self._machine, self._proxy)
        self._machine.group.answer("metrics.page", self._render_own_page)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        drain_signals = asyncio.Queue[int]()
        stop_now = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, drain_signals.put_nowait, number)
        loop.add_signal_handler(STOP_NOW, stop_now.set)

        async def drain_when_told() -> None:
            grace = await drain_signals.get() == signal.SIGTERM
            self._channel.report(Report.DRAINING)
            await self._proxy.drain(grace)

        await self._proxy.start()
        try:
            await first_of(drain_when_told(), stop_now.wait())
            await self._machine.ask_supervisor("metrics.save", timeout=1)
        finally:
            await self._proxy.close()
            await self._machine.bus.close()

    async def _until_all_polled(self) -> None:
        """Otherwise `/health` could pass on one connection and then fail on the next."""
        self._logs.is_quiet = False
        self._channel.report(Report.POLLED)
        await self._machine.status.until(lambda status: bool(status.get("ready")))

    async def _render_own_page(self, _: bytes) -> bytes:
        return zlib.compress(await self._proxy.recorder.page.render(), 1)

    async def _render_totals(self) -> bytes:
        """Without an answer it repeats the last page, since in one of its own the counters would fall."""
        if answer := await self._machine.ask_supervisor("metrics.totals", timeout=_TOTALS_TIMEOUT):
            self._totals = answer
        return zlib.decompress(self._totals) if self._totals else b""
