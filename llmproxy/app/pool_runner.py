"""Runs one pool: its discovery, its monitor and its plugins, across reloads.

A config takes effect in steps, so that a request never meets half of one. `prepare` starts what is new beside
what is serving, `first_poll` waits for the new endpoints, `switch` changes over at once, and `close_replaced`
stops what is no longer used.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from llmproxy.admission.gate import Gate
from llmproxy.admission.pairing import Pairing
from llmproxy.admission.queue import WaitQueue
from llmproxy.app.plan import Built, PoolPlan
from llmproxy.app.plugin_host import PluginHost
from llmproxy.clock import RunningClock
from llmproxy.config.schema import Config
from llmproxy.contract import PoolSettings
from llmproxy.discovery.membership import Membership
from llmproxy.dispatch.retry_budget import RetryBudget
from llmproxy.dispatch.routing import Destination
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.kv_events.follower import Follower
from llmproxy.monitor.monitor import Monitor
from llmproxy.monitor.poller import Pollers
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.registry import type_name
from llmproxy.scale_from_zero.lifecycle import PoolScaling, Scaling
from llmproxy.scheduling.scheduler import Scheduler
from llmproxy.sessions import Sessions
from llmproxy.telemetry.recorder import Recorder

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
        pollers: Pollers,
        sessions: Sessions,
        recorder: Recorder,
    ) -> None:
        self._plan = plan
        self._recorder = recorder
        self.pool = Pool(name, plan.config)
        self.monitor = Monitor(self.pool, clock, pollers)
        self._scaling = PoolScaling(scaling, self.pool, self.monitor, self.first_poll)
        self._gate = Gate(self.pool, queue, sessions, self._plugin_failed)
        self._membership = Membership(name, self._set_members, self._discovery_failed)
        self._kv_events = Follower(self.pool, self.monitor.connector)
        self._budget = RetryBudget()
        self._plugin_host = PluginHost(self.pool, self._plugin_failed)
        self.pool.on_state.append(self._state_changed)

    async def prepare(self, plan: PoolPlan) -> None:
        """Starts the plan's new plugins and sources beside the present ones, which go on serving."""
        plan = replace(
            plan,
            extractors=_keep_if_unchanged(self._plan.extractors, plan.extractors),
            pre_schedule=_keep_if_unchanged(self._plan.pre_schedule, plan.pre_schedule),
            scheduler=_keep_if_unchanged(self._plan.scheduler, plan.scheduler),
            prefill_scheduler=_keep_if_unchanged(self._plan.prefill_scheduler, plan.prefill_scheduler),
        )
        self._plan = plan
        config = plan.config
        self.monitor.connector.configure(plan.api_key, plan.authorities, config.monitor.timeout)
        self.monitor.set_external(config.external)
        self._scaling.prepare(plan.pre_schedule.plugins)
        await self._plugin_host.start(plan.plugins)
        self.monitor.on_scrape = [
            *self._plugin_host.hooks(plan.plugins, "scraped"),
            self._gate.scraped,
            self._kv_events.scraped,
        ]
        self.pool.stage()
        self._membership.set_sources(list(zip(config.discovery, plan.discovery, strict=True)))

    async def first_poll(self) -> None:
        """Returns once every source has been asked, and every endpoint polled, with whatever result."""
        await self._membership.first_tried()
        await self.monitor.first_poll()

    def switch(self, config: Config) -> Destination:
        """Puts the prepared plan to work, in one step."""
        plan = self._plan
        self._gate.plugin = plan.pre_schedule.value
        self._gate.on_pick = self._plugin_host.hooks(plan.first_pass_plugins, "picked")
        self._gate.scheduler = Scheduler(*plan.scheduler.value, self._plugin_failed)
        self._gate.set_holding(plan.config.holds)
        self._scaling.switch(plan.pre_schedule.plugins)
        self.pool.configure(plan.config)
        self._kv_events.stop_unwanted()
        self._membership.retire_replaced()
        pool = plan.config
        settings = PoolSettings(
            plan.api_key,
            plan.authorities,
            config.timeouts_of(pool),
            config.resume_of(pool),
            pool.split,
            pool.external,
        )
        return Destination(self._gate, self.monitor.connector, self._budget, settings, self._pairing())

    def _pairing(self) -> Pairing | None:
        split, built = self._plan.config.split, self._plan.prefill_scheduler
        if split is None:
            return None
        on_pick = self._plugin_host.hooks(built.plugins, "picked")
        return Pairing(split, built.value.filters, built.value.scorers, on_pick, self._plugin_failed)

    def retire(self) -> None:
        """Takes the place of `switch` when the new config no longer has this pool. `close` follows."""
        self._scaling.retire(self._remove_endpoints)

    async def close_replaced(self) -> None:
        await self._scaling.close_stopped()
        await self._plugin_host.close(keep=self._plan.plugins)

    async def close(self) -> None:
        """Requests that are under way finish; those that wait are told that the pool is empty."""
        self.retire()
        await self._membership.close()
        await self._scaling.close_stopped()
        await self._plugin_host.close()
        await self.monitor.close()
        await self._kv_events.close()
        self._remove_endpoints()

    def _remove_endpoints(self) -> None:
        self.pool.on_state.clear()  # The whole pool is going, so its endpoints are not logged one by one.
        self.pool.set_members((), self)

    def extract(self, spec: EndpointSpec) -> Mapping[str, str]:
        """Merges the attributes from all of the pool's extractors. A later one wins."""
        attributes: dict[str, str] = {}
        for extractor in self._plan.extractors.value:
            attributes.update(self._plugin_host.call(extractor, "extract", spec) or {})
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


def _keep_if_unchanged(old: Built[T], new: Built[T]) -> Built[T]:
    return old if old.config == new.config else new
