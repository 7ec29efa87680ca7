"""The whole proxy: its parts, wired together from a plan."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from prometheus_client import Metric

from llmproxy.admin.keys import Keys
from llmproxy.admission.queue import WaitQueue
from llmproxy.app.plan import Plan
from llmproxy.app.pool_runner import PoolRunner
from llmproxy.app.relays import LocalRelay, Relays
from llmproxy.app.workers.pool import WorkerPool
from llmproxy.batches.service import Batches
from llmproxy.clock import RunningClock
from llmproxy.cluster.replica import Replica
from llmproxy.config.schema import Config
from llmproxy.config.values import Address
from llmproxy.discovery.contract import Discovery
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.dispatch.routing import Routing
from llmproxy.dispatch.services import Services
from llmproxy.fleet.pool import Pool
from llmproxy.folder.data_folder import DataFolder
from llmproxy.monitor.poller import Pollers
from llmproxy.planning.record.recording import Recording
from llmproxy.scale_from_zero.lifecycle import Scaling
from llmproxy.sessions import Sessions
from llmproxy.storage.database import Database
from llmproxy.storage.location import data_folder
from llmproxy.storage.records import DatabaseRecords
from llmproxy.tasks import Tasks
from llmproxy.telemetry import metrics
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts
from llmproxy.waiting import move_on_after

log = logging.getLogger(__name__)

_FIRST_POLL_TIMEOUT = 30.0
_NEED_A_RESTART = ("listen", "reuse_port", "data_dir", "state", "tracing")


class Service(Protocol):
    """A part that runs only if the config asks for it."""

    async def start(self) -> None: ...

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        """Called before `start`, and after every reload."""

    async def close(self) -> None: ...


class Proxy:
    address: Address  # It has the port that was really bound, which differs if the config says 0.

    def __init__(self, plan: Plan, logs: Logs, workers: int = 1) -> None:
        self.plan = plan
        self._startup_plan = plan  # It still decides the settings that need a restart.
        self._logs = logs
        self.recorder = Recorder(logs)
        self.sessions = Sessions(plan.config.sessions)
        self.queue = WaitQueue(plan.config.queue)
        self._clock = RunningClock()
        self.accounts = Accounts(self.queue.charge)
        state = plan.config.state
        self.replica = Replica(state, self.sessions, self.accounts) if state.url else None
        store = self.replica.store if self.replica else None
        self._database = database = Database(data_folder(plan.config))
        self.folder = DataFolder(database, self.sessions, self.accounts, store) if database.folder else None
        self.keys = Keys(self.replica, self.folder, self._admit)
        storage = self.replica.records if self.replica else DatabaseRecords(database)
        self.dispatcher = Dispatcher(Services(self.sessions, self.accounts, self.recorder, storage))
        self.relays = self._new_relays(workers)
        self.batches = Batches(self.dispatcher, self._clock, database.folder, self.replica is not None)
        self._pollers = Pollers()
        self.runners: dict[str, PoolRunner] = {}
        self._tasks = Tasks()
        self.recorder.page.sources.append(self._metrics)
        if self.replica:
            self.recorder.page.sources.append(self.replica.metrics)
        if self.folder:
            self.recorder.page.sources.append(self.folder.metrics)
        # Each is given every pool's sources of a new plan, before they start.
        self._before_discovery: list[Callable[[Mapping[str, Sequence[Discovery]]], None]] = []
        self.recording = Recording(self.dispatcher.services)
        self.services = [self.recording, *self._optional_services(plan.config)]
        self.scaling = Scaling(self.queue, self.replica)

    def _new_relays(self, workers: int) -> Relays:
        if workers == 1:
            return LocalRelay(self.dispatcher, self._clock)
        return WorkerPool(workers, self.dispatcher, self._clock, self.recorder.counts.loop_lag)

    def _optional_services(self, config: Config) -> Iterator[Service]:
        """Each is imported only when it is used, because one needs an extra and all would slow the start."""
        if config.tracing:
            from llmproxy.telemetry.tracing import Tracer

            yield Tracer(config.tracing, self.recorder)
        if config.admin.listen or self.replica:
            from llmproxy.admin.operations import Operations

            operations = Operations(
                self.replica, self.folder, self.keys, self.dispatcher, self.recorder, self.queue
            )
            self._before_discovery.append(operations.registrations.prepare)
            operations.problem_sources.append(self.recording.problem)
            yield operations
            if config.admin.listen:
                from llmproxy.admin.server import AdminServer

                yield AdminServer(config.admin, self.dispatcher, self.recorder, operations)

    @property
    def url(self) -> str:
        return f"{'https' if self._startup_plan.tls else 'http'}://{self.address}"

    @property
    def pools(self) -> list[Pool]:
        return [runner.pool for runner in self.runners.values()]

    async def start(self) -> None:
        """Returns once it listens. `dispatcher.ready` tells when the back ends were first polled."""
        self._logs.configure(self.plan.config.log)
        self.address = await self.relays.listen(self.plan)
        self._tasks.keep_running(self._clock.tick_forever)
        if self.folder:
            await self.folder.start()
        await self.keys.load()
        if self.replica:
            await self.replica.connect()
        self._switch(self.plan, await self._prepare(self.plan))
        self.keys.start()
        if self.replica:
            await self.replica.start()
        for service in self.services:
            await service.start()
        await self.scaling.start()
        await self.batches.start()
        await self.relays.start()
        log.info("Listening on %s", self.url)
        self._tasks.keep_running(self.sessions.sweep_forever)
        self._tasks.keep_running(self.accounts.post_forever)
        self._tasks.keep_running(self.recorder.measure_lag_forever)
        self._tasks.start(self._become_ready())

    async def reload(self, plan: Plan) -> None:
        """New endpoints are polled before the switch, so that no request meets a pool that is not up."""
        for key in _changes_that_need_a_restart(self._startup_plan, plan):
            log.warning("The change of `%s` takes effect only after a restart", key)
        self.keys.configure(plan.config)
        self._admit()  # A revoked key must not wait for slow endpoints.
        runners = await self._prepare(plan)
        await _first_poll(runners)
        previous = self.runners
        self._switch(plan, runners)
        await self.dispatcher.catch_up()
        for name, runner in previous.items():
            if name in runners:
                await runner.close_replaced()
            else:
                await runner.close()

    async def drain(self, grace: bool = True) -> None:
        """Fails `/health` at once, but takes requests until load balancers have had time to notice."""
        timeouts = self.plan.config.timeouts
        self.dispatcher.is_draining = True
        self.scaling.drain()
        log.info("Draining for up to %g s; a second signal stops at once", timeouts.drain)
        if self._startup_plan.config.reuse_port:
            # Otherwise the kernel would go on sending us our share of new connections.
            asyncio.get_running_loop().call_later(timeouts.grace if grace else 0, self.relays.stop_listening)
        async with move_on_after(timeouts.drain):
            await self.relays.drain(grace)

    async def close(self) -> None:
        self.dispatcher.is_draining = True
        await self.relays.close()
        await self.batches.close()
        await self._tasks.close()
        await self.dispatcher.close()
        await asyncio.gather(*(runner.close() for runner in self.runners.values()))
        await self.scaling.close()
        for service in self.services:
            await service.close()
        await self.keys.close()
        is_saved = await self.folder.close() if self.folder else False
        if self.replica:
            await self.replica.close(usage_is_in_folder=is_saved)
        await self._database.close()

    async def _prepare(self, plan: Plan) -> dict[str, PoolRunner]:
        runners = {
            name: self.runners.get(name)
            or PoolRunner(
                name,
                pool,
                self.queue,
                self.scaling,
                self._clock,
                self._pollers,
                self.sessions,
                self.recorder,
            )
            for name, pool in plan.pools.items()
        }
        for callback in self._before_discovery:
            callback({name: pool.discovery for name, pool in plan.pools.items()})
        for name, runner in runners.items():
            await runner.prepare(plan.pools[name])
        return runners

    def _switch(self, plan: Plan, runners: dict[str, PoolRunner]) -> None:
        """Puts a prepared plan to work. It never awaits, so a request sees the old config or the new."""
        for name in self.runners.keys() - runners.keys():
            self.runners[name].retire()
        config = plan.config
        self.plan = plan
        self.runners = runners
        self._logs.configure(config.log)
        self.sessions.configure(config.sessions)
        self.queue.limits = config.queue
        destinations = {name: runner.switch(config) for name, runner in runners.items()}
        self.relays.switch(plan)
        # A worker that starts later must be like the others, so TLS stays on or off.
        tls = (config.tls or self._startup_plan.config.tls) if self._startup_plan.tls else None
        in_force = config.model_copy(update={"tls": tls, "metering": config.metering_in_force})
        self.dispatcher.route_by(Routing(in_force, destinations))
        self.keys.configure(config)
        self._admit()
        pools = {name: runner.pool for name, runner in runners.items()}
        if self.replica:
            self.replica.configure(pools)
        for service in self.services:
            service.configure(config, pools)
        self.scaling.configure(config)
        self.batches.configure(config.batches)
        if lockout := self.dispatcher.keyring.lockout:
            log.warning("%s", lockout)
        elif self.dispatcher.keyring.is_open and not self.address.is_loopback:
            log.warning(
                "Anyone who can reach %s can use the back ends; set --api-key or auth.keys", self.address
            )

    def _admit(self) -> None:
        """Puts the keys of the config and of the admin API to work."""
        self.dispatcher.admit_by(self.keys.auth, self.keys.lockout)
        if self.folder:
            self.folder.budgets.apply()
        if self.replica:
            self.replica.keys_changed()

    async def _become_ready(self) -> None:
        await _first_poll(self.runners)
        self.dispatcher.ready.set()

    def _metrics(self) -> Iterator[Metric]:
        yield from metrics.pool_metrics(self.pools, self.queue.waiting)
        yield from self.scaling.metrics()
        yield from metrics.request_metrics(self.pools, self.recorder.counts)
        yield from self.accounts.metrics()
        yield from self.batches.metrics()
        yield from metrics.process_metrics(self.recorder.counts, len(self.sessions), self._logs.dropped)
        yield from metrics.resource_metrics(self.relays.pids)
        yield from self.relays.metrics()


def _changes_that_need_a_restart(running: Plan, new: Plan) -> list[str]:
    keys = [key for key in _NEED_A_RESTART if getattr(new.config, key) != getattr(running.config, key)]
    # A certificate can be replaced, but TLS cannot be turned on or off.
    if (new.tls is None) != (running.tls is None):
        keys.append("tls")
    return keys


async def _first_poll(runners: dict[str, PoolRunner]) -> None:
    async with move_on_after(_FIRST_POLL_TIMEOUT):
        await asyncio.gather(*(runner.first_poll() for runner in runners.values()))
