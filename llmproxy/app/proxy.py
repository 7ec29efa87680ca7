"""The whole proxy: its parts, wired together from a plan."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from prometheus_client import Metric

from llmproxy.admission.queue import WaitQueue
from llmproxy.app.plan import Plan
from llmproxy.app.pool_runner import PoolRunner
from llmproxy.app.port import OwnPort, Port
from llmproxy.clock import RunningClock
from llmproxy.config.schema import Config
from llmproxy.config.values import Address
from llmproxy.discovery.contract import Discovery
from llmproxy.discovery.shared import SharedSources
from llmproxy.dispatch.routing import Routing
from llmproxy.fleet.pool import Pool
from llmproxy.monitor.poller import Pollers
from llmproxy.relay.server import Gateway
from llmproxy.scale_from_zero.lifecycle import Scaling
from llmproxy.state.deployment import Deployment
from llmproxy.state.machine import Machine
from llmproxy.state.sessions import Sessions
from llmproxy.tasks import Tasks
from llmproxy.telemetry import metrics
from llmproxy.telemetry.logs import Logs
from llmproxy.telemetry.recorder import Recorder
from llmproxy.tenants.accounts import Accounts

log = logging.getLogger(__name__)

_FIRST_POLL_TIMEOUT = 30.0
NEED_A_RESTART = ("listen", "reuse_port", "state", "tracing")


class Service(Protocol):
    """A part that runs only if the config asks for it."""

    async def start(self) -> None: ...

    def configure(self, config: Config, pools: Mapping[str, Pool]) -> None:
        """Called before `start`, and after every reload."""

    async def close(self) -> None: ...


class Seat(NamedTuple):
    """What a proxy is given when it is one of several workers."""

    machine: Machine
    port: Port
    admin_socket: socket.socket | None
    until_all_polled: Callable[[], Awaitable[None]]


class Proxy:
    address: Address  # It has the port that was really bound, which differs if the config says 0.

    def __init__(self, plan: Plan, logs: Logs, seat: Seat | None = None) -> None:
        machine = seat.machine if seat else None
        self._seat = seat
        self._port = seat.port if seat else OwnPort()
        self.plan = plan
        self._startup_plan = plan  # It still decides the settings that need a restart.
        self._logs = logs
        self.recorder = Recorder(logs)
        self.sessions = Sessions(plan.config.sessions)
        self.queue = WaitQueue(plan.config.queue)
        self._clock = RunningClock()
        self.accounts = Accounts(self.queue.charge)
        self.gateway = Gateway(self.sessions, self.accounts, self.recorder, self._clock)
        self._pollers = Pollers(machine)
        self._sources = SharedSources(machine) if machine else None
        self.runners: dict[str, PoolRunner] = {}
        self._tasks = Tasks()
        self.recorder.page.sources.append(self._metrics)
        self.deployment = Deployment(plan.config.state, machine)
        # Each is given every pool's sources of a new plan, before they start.
        self._before_discovery: list[Callable[[Mapping[str, Sequence[Discovery]]], None]] = []
        self.services = list(self._optional_services(plan.config))
        self.scaling = Scaling(self.queue, self.deployment)

    def _optional_services(self, config: Config) -> Iterator[Service]:
        """Each is imported only when it is used, because two need extras and all would slow the start."""
        if self.deployment.buses:
            from llmproxy.state.replica import Replica

            yield Replica(
                config.state, self.deployment, self.sessions, self.accounts, self.recorder, self.queue.waiting
            )
        if config.tracing:
            from llmproxy.telemetry.tracing import Tracer

            yield Tracer(config.tracing, self.recorder)
        if config.admin.listen or self.deployment.buses:
            from llmproxy.admin.operations import Operations

            operations = Operations(self.deployment, self.gateway, self.recorder, self.queue)
            self._before_discovery.append(operations.registrations.prepare)
            yield operations
            if config.admin.listen:
                from llmproxy.admin.server import AdminServer

                shared_socket = self._seat.admin_socket if self._seat else None
                yield AdminServer(config.admin, self.gateway, self.recorder, operations, shared_socket)

    @property
    def url(self) -> str:
        return f"{'https' if self._startup_plan.tls else 'http'}://{self.address}"

    @property
    def pools(self) -> list[Pool]:
        return [runner.pool for runner in self.runners.values()]

    async def start(self) -> None:
        """Returns once it listens. `gateway.ready` tells when the back ends were first polled."""
        self._logs.configure(self.plan.config.log)
        await self._listen()
        self._tasks.keep_running(self._clock.tick_forever)
        await self.deployment.start()
        self._switch(self.plan, await self._prepare(self.plan))
        for service in self.services:
            await service.start()
        await self.scaling.start()
        await self._port.start_serving(self.url)
        self._tasks.keep_running(self.sessions.sweep_forever)
        self._tasks.keep_running(self.accounts.post_forever)
        self._tasks.keep_running(self.recorder.measure_lag_forever)
        self._tasks.start(self._become_ready())

    async def reload(self, plan: Plan) -> None:
        await self.finish_reload(plan, await self.prepare_reload(plan))

    async def prepare_reload(self, plan: Plan) -> dict[str, PoolRunner]:
        """New endpoints are polled before the switch, so that no request meets a pool that is not up."""
        for key in _changes_that_need_a_restart(self._startup_plan, plan):
            log.warning("The change of `%s` takes effect only after a restart", key)
        self.gateway.admit_by(plan.config.auth)  # A revoked key must not wait for slow endpoints.
        runners = await self._prepare(plan)
        await _first_poll(runners)
        return runners

    async def finish_reload(self, plan: Plan, runners: dict[str, PoolRunner]) -> None:
        previous = self.runners
        self._switch(plan, runners)
        for name, runner in previous.items():
            if name in runners:
                await runner.close_replaced()
            else:
                await runner.close()
        if self._sources:
            await self._sources.forget_removed()

    async def drain(self, grace: bool = True) -> None:
        """Fails `/health` at once, but takes requests until load balancers have had time to notice."""
        timeouts = self.plan.config.timeouts
        self.gateway.draining = True
        self.scaling.drain()
        log.info("Draining for up to %g s; a second signal stops at once", timeouts.drain)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeouts.drain):
                await asyncio.sleep(timeouts.grace if grace else 0)
                self.gateway.stop_accepting()
                if self._startup_plan.config.reuse_port:
                    # Otherwise the kernel would go on sending us our share of new connections.
                    self._port.close()
                while self.gateway.busy:
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        self.gateway.draining = True
        self._port.close()
        await self._tasks.close()
        await self.gateway.close()
        await asyncio.gather(*(runner.close() for runner in self.runners.values()))
        await self.scaling.close()
        for service in self.services:
            await service.close()
        await self.deployment.close()

    async def _listen(self) -> None:
        tls = self.plan.tls
        if tls:
            tls.sni_callback = self._use_current_certificate
        self.address = await self._port.open(self.plan.config, self.gateway.server, tls)

    def _use_current_certificate(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """The listener keeps its first TLS context, so a reloaded one is swapped in at each handshake."""
        if self.plan.tls:
            connection.context = self.plan.tls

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
                self._sources,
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
        self.gateway.route_by(Routing(config, destinations))
        for service in self.services:
            service.configure(config, {name: runner.pool for name, runner in runners.items()})
        self.scaling.configure(config)
        if lockout := self.gateway.keyring.lockout:
            log.warning("%s", lockout)
        elif self.gateway.keyring.is_open and not self.address.is_loopback:
            log.warning(
                "Anyone who can reach %s can use the back ends; set --api-key or auth.keys", self.address
            )

    async def _become_ready(self) -> None:
        await _first_poll(self.runners)
        if self._seat:
            await self._seat.until_all_polled()
        self.gateway.ready.set()

    def _metrics(self) -> Iterator[Metric]:
        yield from metrics.pool_metrics(self.pools, self.queue.waiting)
        yield from self.scaling.metrics()
        yield from metrics.request_metrics(self.pools, self.recorder.counts)
        yield from self.accounts.metrics()
        yield from metrics.process_metrics(self.recorder.counts, len(self.sessions), self._logs.dropped)


def _changes_that_need_a_restart(running: Plan, new: Plan) -> list[str]:
    keys = [key for key in NEED_A_RESTART if getattr(new.config, key) != getattr(running.config, key)]
    # A certificate can be replaced, but TLS cannot be turned on or off.
    if (new.tls is None) != (running.tls is None):
        keys.append("tls")
    return keys


async def _first_poll(runners: dict[str, PoolRunner]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_POLL_TIMEOUT):
            await asyncio.gather(*(runner.first_poll() for runner in runners.values()))
