"""The parent of the workers. It holds what must outlive each of them, and serves no request itself."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from llmproxy.app.plan import Plan
from llmproxy.app.reloader import Reloader
from llmproxy.app.signals import StopSignals, first_of
from llmproxy.app.workers.child import Child, worker_command
from llmproxy.app.workers.crew import Crew
from llmproxy.app.workers.dispatcher import Dispatcher, bind, bind_one
from llmproxy.app.workers.launch import Launch, Report, Settings
from llmproxy.app.workers.metrics import MetricsKeeper
from llmproxy.app.workers.reloads import reload_workers, with_running_settings
from llmproxy.app.workers.worker import STOP_NOW
from llmproxy.clock import RunningClock
from llmproxy.config.loading import ConfigSource
from llmproxy.config.values import Address
from llmproxy.errors import CommandError
from llmproxy.scale_from_zero.lifecycle import worker_died
from llmproxy.state.bus import new_member_id, worker_id
from llmproxy.state.deployment import GROUP
from llmproxy.state.group import Group
from llmproxy.state.limits import withdraw_holdings
from llmproxy.state.local_bus import LocalBus, Wiring
from llmproxy.state.machine import Machine
from llmproxy.state.tables import Tables
from llmproxy.state.worker_link import withdraw_load
from llmproxy.state.worker_usage import UsageKeeper
from llmproxy.tasks import Tasks
from llmproxy.telemetry.log_relay import LogRelay
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.recorder import Recorder

log = logging.getLogger(__name__)

# A worker gets this long to close after its drain, which covers a store that hangs.
_CLOSE_TIMEOUT = 10.0
# A reload does not wait for a worker that has been stuck for this long, but replaces it.
_NOT_AWAITED = 4.0


async def supervise(plan: Plan, source: ConfigSource, workers: int, logs: Logs, reloader: Reloader) -> None:
    signals = StopSignals()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.request_reload)
    supervisor = Supervisor(Settings(plan.config, source.path, source.folder), workers, logs)
    try:
        await first_of(supervisor.start(reloader), signals.came.wait())
        await signals.drain_when_told(supervisor.drain)
    finally:
        await supervisor.close()


class Supervisor:
    def __init__(self, settings: Settings, workers: int, logs: Logs) -> None:
        config = settings.config
        logs.configure(config.log)
        self._settings = settings
        self._had_keys = bool(config.auth.keys)
        self._command = worker_command()
        self._logs = logs
        self._relay = LogRelay(logs)
        self._recorder = Recorder(logs)
        self._clock = RunningClock()
        self._tasks = Tasks()
        self._news = asyncio.Event()  # A worker has reported something new, or has ended.
        self._has_lost_a_worker = False

        listeners = bind(config.listen, "--host or --port", config.reuse_port)
        self._address = Address(config.listen.host, listeners[0].getsockname()[1])
        self._admin_socket = bind_one(config.admin.listen, "--admin") if config.admin.listen else None
        self._lifeline, self._own_end_of_lifeline = os.pipe()
        self._crew = Crew(workers, self._spawn, self._worker_ended)
        self._dispatcher = Dispatcher(listeners, self._crew.takers)

        self._wiring = Wiring.create(processes=workers + 1)
        self._bus = LocalBus(self._wiring, 0, new_member_id())
        self._machine = Machine(self._bus)
        self._group = Group(GROUP, self._bus.member, [self._bus], is_listed=False)
        # The keepers answer the workers' questions by themselves.
        self._keepers = (
            Tables(self._group),
            UsageKeeper(self._machine),
            MetricsKeeper(self._machine, self._crew, self._recorder, logs),
        )

    async def start(self, reloader: Reloader) -> None:
        """Raises CommandError if a worker cannot start, as one process would."""
        self._tasks.keep_running(self._clock.tick_forever)
        self._tasks.keep_running(partial(self._crew.watch_forever, self._free_stuck_connections))
        await self._machine.start()
        await self._group.start()
        try:
            self._crew.start()
        except OSError as error:
            raise CommandError(f"cannot start a worker: {error}") from None
        self._choose_leader()
        await self._until(lambda: self._has_lost_a_worker or self._crew.all_reported(Report.STARTED))
        if self._has_lost_a_worker:
            raise CommandError("a worker could not start")
        self._crew.replaces = True
        self._dispatcher.start()
        log.info("Started %d workers", len(self._crew.children))
        log.info("Listening on %s://%s", "https" if self._settings.config.tls else "http", self._address)
        self._tasks.keep_running(
            partial(reloader.run, self._reload, self._recorder.counts, self._show_reload)
        )
        self._tasks.start(self._become_ready())

    async def _become_ready(self) -> None:
        await self._until(lambda: self._crew.all_reported(Report.POLLED))
        self._crew.has_been_ready = True
        await self._machine.status.set("ready", True)

    async def drain(self, grace: bool) -> None:
        config = self._settings.config
        self._crew.replaces = False
        self._signal_all(signal.SIGTERM if grace else signal.SIGINT)
        if config.reuse_port:
            # Otherwise the kernel would go on sending us our share of new connections.
            delay = config.timeouts.grace if grace else 0
            asyncio.get_running_loop().call_later(delay, self._dispatcher.stop_listening)
        await self._crew.until_gone(config.timeouts.drain)

    async def close(self) -> None:
        self._crew.replaces = False
        self._dispatcher.stop_listening()
        self._signal_all(STOP_NOW)
        await self._crew.until_gone(_CLOSE_TIMEOUT)
        self._signal_all(signal.SIGKILL)
        await self._crew.until_gone(_CLOSE_TIMEOUT)
        await self._tasks.close()
        await self._bus.close()
        self._relay.close()

    def _signal_all(self, number: int) -> None:
        """A worker that is still starting has nothing to finish, and may have no handler yet."""
        for child in self._crew.children:
            child.send_signal(number if child.has_started else signal.SIGKILL)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news.clear()
            await self._news.wait()

    def _spawn(self, slot: int, serial: int) -> Child:
        def launch_with(channel: int) -> Launch:
            return Launch(
                settings=self._settings,
                member=worker_id(self._bus.member, serial),
                slot=slot,
                address=self._address,
                is_replacement=self._crew.has_been_ready,
                had_keys=self._had_keys,
                wiring=self._wiring,
                channel=channel,
                lifeline=self._lifeline,
                admin_socket=self._admin_socket.fileno() if self._admin_socket else None,
            )

        return Child(self._command, launch_with, self._relay, self._clock, self._worker_reported)

    def _worker_reported(self, child: Child, news: set[Report]) -> None:
        if Report.POLLED in news and self._crew.has_been_ready:
            log.info("Worker %d (pid %d) is serving", child.slot, child.pid)
        self._news.set()
        self._choose_leader()

    def _worker_ended(self, child: Child) -> None:
        """Says what the worker would have said on leaving, so that nobody waits for it or counts its load."""
        self._has_lost_a_worker = True
        self._news.set()
        self._dispatcher.place(child.take_back_connections())
        withdraw_load(self._bus, child.member)
        withdraw_holdings(self._bus, child.member)
        worker_died(self._bus, child.member)
        for group in (self._machine.group, self._group):
            self._tasks.start(group.report_dead(child.member))
        self._choose_leader()

    def _choose_leader(self) -> None:
        if self._crew.children:
            self._set_status("leader", self._crew.children[0].member)

    def _show_reload(self) -> None:
        self._set_status("reload_error", self._recorder.counts.reload_error)

    def _set_status(self, key: str, value: str) -> None:
        if self._machine.status.values.get(key) != value:
            self._machine.status.set_nowait(key, value)

    def _free_stuck_connections(self) -> None:
        for child in self._crew.children:
            is_stuck = Report.CLOSED in child.reports or child in self._crew.unresponsive()
            if is_stuck and child not in self._crew.takers():
                self._dispatcher.place(child.take_back_connections())

    async def _reload(self, plan: Plan) -> None:
        settings = replace(self._settings, config=with_running_settings(self._settings.config, plan.config))

        def accept() -> None:
            self._settings = settings
            self._had_keys |= bool(settings.config.auth.keys)
            self._logs.configure(settings.config.log)

        workers = [
            child.member
            for child in self._crew.children
            if child.has_started and child.silent_for < _NOT_AWAITED
        ]
        switched = await reload_workers(self._machine, workers, settings, accept)
        for child in self._crew.children:
            if child.member not in switched and child.settings is not settings:
                log.warning("Worker %d (pid %d) has not taken the new config", child.slot, child.pid)
                child.kill()
