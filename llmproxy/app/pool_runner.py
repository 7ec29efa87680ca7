"""Runs one pool: its discovery, its monitor and its plugins, across reloads."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from llmproxy.admission.gate import Gate
from llmproxy.admission.queue import WaitQueue
from llmproxy.app.plan import Part, PoolPlan
from llmproxy.config.schema import Timeouts
from llmproxy.discovery.membership import Membership
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.spec import EndpointSpec
from llmproxy.gateway.retries import RetryBudget
from llmproxy.gateway.routing import Destination
from llmproxy.monitor.clock import RunningClock
from llmproxy.monitor.monitor import Monitor
from llmproxy.registry import type_name
from llmproxy.scale_from_zero.lifecycle import PoolScaling, Scaling
from llmproxy.scheduling.scheduler import Scheduler
from llmproxy.state.sessions import Sessions
from llmproxy.telemetry.recorder import Recorder
from llmproxy.upstream.connector import Connector

log = logging.getLogger(__name__)

T = TypeVar("T")


class PoolRunner:
    def __init__(
        self,
        name: str,
        plan: PoolPlan,
        queue: WaitQueue,
        scaling: Scaling,
        clock: RunningClock,
        sessions: Sessions,
        recorder: Recorder,
    ) -> None:
        self.pool, self._plan, self._recorder = Pool(name, plan.config), plan, recorder
        self.monitor = Monitor(self.pool, clock)
        self._scaling = PoolScaling(scaling, self.pool, self.monitor, self.first_poll)
        self._gate = Gate(self.pool, queue, sessions, self._plugin_failed)
        self._membership = Membership(name, self._set_members, self._discovery_failed)
        self._connector, self._budget = Connector(), RetryBudget()
        self._started: list[object] = []
        self.pool.on_state.append(self._state_changed)

    async def prepare(self, plan: PoolPlan) -> None:
        """Starts the plan's new plugins and sources beside the present ones, which go on serving."""
        self._plan = plan = replace(
            plan,
            extractors=_kept(self._plan.extractors, plan.extractors),
            pre_schedule=_kept(self._plan.pre_schedule, plan.pre_schedule),
            scheduler=_kept(self._plan.scheduler, plan.scheduler),
        )
        config = plan.config
        self.monitor.connector.configure(plan.api_key, plan.tls, config.monitor.timeout)
        self._scaling.prepare(plan.pre_schedule.plugins)
        for plugin in self._plugins():
            if not _among(plugin, self._started):
                self._started.append(plugin)
                await self._run_hook(plugin, "start", self.pool)
        self.monitor.on_scrape = self._hooks("scraped")
        self.pool.stage()
        self._membership.set_sources(list(zip(config.discovery, plan.discovery, strict=True)))

    async def first_poll(self) -> None:
        await self._membership.first_tried()
        await self.monitor.first_poll()

    def switch(self, timeouts: Timeouts) -> Destination:
        """Puts the prepared plan to work, in one step."""
        plan, config = self._plan, self._plan.config
        self._connector.configure(plan.api_key, plan.tls, timeouts.connect)
        self._gate.plugin, self._gate.on_pick = plan.pre_schedule.value, self._hooks("picked")
        self._gate.scheduler = Scheduler(*plan.scheduler.value, self._plugin_failed)
        self._scaling.switch(plan.pre_schedule.plugins)
        self.pool.configure(config)
        self._membership.retire_replaced()
        return Destination(self._gate, self._connector, self._budget, timeouts)

    def retire(self) -> None:
        """Called at the switch to a config that no longer has this pool. `close` follows."""
        self._scaling.retire(self._remove_endpoints)

    async def close_replaced(self) -> None:
        await self._scaling.close_stopped()
        await self._close_plugins(keep=self._plugins())

    async def close(self) -> None:
        """Requests that are under way finish; those that wait are told that the pool is empty."""
        self.retire()
        await self._membership.close()
        await self._scaling.close_stopped()
        await self._close_plugins(keep=())
        await self.monitor.close()
        self._remove_endpoints()
        self._connector.close()

    def _remove_endpoints(self) -> None:
        self.pool.on_state.clear()  # the whole pool is going, so no line is logged for each endpoint
        self.pool.set_members((), self)

    def _plugins(self) -> list[object]:
        plan = self._plan
        return [*plan.extractors.plugins, *plan.pre_schedule.plugins, *plan.scheduler.plugins]

    async def _close_plugins(self, keep: Sequence[object]) -> None:
        closing = [plugin for plugin in self._started if not _among(plugin, keep)]
        self._started = [plugin for plugin in self._started if _among(plugin, keep)]
        for plugin in closing:
            await self._run_hook(plugin, "close")

    async def _run_hook(self, plugin: object, name: str, *args: object) -> None:
        try:
            if hook := getattr(plugin, name, None):
                await hook(*args)
        except Exception as error:
            self._plugin_failed(plugin, error)

    def _hooks(self, name: str) -> list[Callable[..., None]]:
        return [self._guarded(plugin, name) for plugin in self._plugins() if hasattr(plugin, name)]

    def _guarded(self, plugin: object, method: str) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            try:
                return getattr(plugin, method)(*args)
            except Exception as error:
                self._plugin_failed(plugin, error)
                return None

        return call

    def extract(self, spec: EndpointSpec) -> Mapping[str, str]:
        attributes: dict[str, str] = {}
        for extractor in self._plan.extractors.value:
            attributes.update(self._guarded(extractor, "extract")(spec) or {})
        return attributes

    def _set_members(self, specs: list[EndpointSpec]) -> None:
        self.pool.set_members(specs, self)
        self.monitor.sync_endpoints()

    def _plugin_failed(self, plugin: object, error: Exception) -> None:
        self._recorder.plugin_failed(type_name(plugin), error)

    def _discovery_failed(self) -> None:
        self._recorder.counts.discovery_errors[self.pool.name] += 1

    def _state_changed(self, endpoint: Endpoint, earlier: State) -> None:
        subject = f"Endpoint {endpoint.name} of pool {self.pool.name}"
        if self.pool.by_name.get(endpoint.name) is not endpoint:
            log.info("%s has left, with %d requests to finish", subject, endpoint.in_flight)
        elif endpoint.state is State.EJECTED:
            endpoint.ejections += 1
            log.warning("%s is ejected: %s", subject, endpoint.health.reason)
        else:
            log.info("%s is %s", subject, "back on trial" if endpoint.health.on_trial else endpoint.state)


def _kept(old: Part[T], new: Part[T]) -> Part[T]:
    return old if old.config == new.config else new


def _among(plugin: object, plugins: Sequence[object]) -> bool:
    return any(plugin is other for other in plugins)
