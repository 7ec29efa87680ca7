"""The package's entry point: the only module of it that the rest of the proxy imports.

The app makes these calls for every pool, and does not know which pools scale from zero. For a pool without
the plugin they do nothing.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import product

from prometheus_client import Metric

from llmproxy.admission.queue import WaitQueue
from llmproxy.cluster.replica import Replica
from llmproxy.config.errors import ConfigError, suggest, under
from llmproxy.config.schema import Config
from llmproxy.fleet.pool import Pool
from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget
from llmproxy.scale_from_zero.activators.vllm_sleep import VllmSleepActivator
from llmproxy.scale_from_zero.controller import Controller
from llmproxy.scale_from_zero.election import LeaderElection
from llmproxy.scale_from_zero.groups import Groups
from llmproxy.scale_from_zero.liveness import PoolMonitor
from llmproxy.scale_from_zero.phases import Phase
from llmproxy.scale_from_zero.plugin import ScaleFromZero
from llmproxy.telemetry.metrics import family
from llmproxy.upstream.connector import Connector

log = logging.getLogger(__name__)


def check_plugins(plugins: Sequence[object], config: Config) -> None:
    """Raises ConfigError if a pool's pre-schedule plugins do not fit the rest of the config."""
    plugin = _find_plugin(plugins)
    group = plugin.policy.group if plugin else None
    if group and group not in config.groups:
        fix = suggest(group, config.groups) if config.groups else "add it under the top-level key `groups`"
        with under("group"):
            raise ConfigError(f"there is no group {group!r}; {fix}")


def scales_from_zero(plugins: Sequence[object]) -> bool:
    return _find_plugin(plugins) is not None


def find_activator(plugins: Sequence[object]) -> object | None:
    plugin = _find_plugin(plugins)
    return plugin.policy.activator if plugin else None


async def check_activator(activator: object, pool: Pool, connector: Connector) -> str | None:
    """Gives what would keep an activator that has `check` from working. It starts and stops nothing."""
    try:
        await activator.check(ActivationTarget(pool, connector))  # type: ignore[attr-defined]
    except ActivationError as error:
        return str(error)
    return None


class Scaling:
    """Holds what all of a proxy's pools share: the groups, and the leader election among replicas."""

    def __init__(self, queue: WaitQueue, replica: Replica | None) -> None:
        self.queue = queue
        self.groups = Groups()
        self.controllers: dict[str, Controller] = {}  # by pool name
        self.election = LeaderElection(replica.store, replica.members, self.controllers) if replica else None

    async def start(self) -> None:
        """Call this after the store has started, and before the first request."""
        if self.election:
            await self.election.start()

    def configure(self, config: Config) -> None:
        """Call this right after every pool's `switch`, with no `await` in between."""
        self.groups.rules = config.groups
        self._warn_of_unwakeable_pools(config)

    def drain(self) -> None:
        """Stops scaling idle pools down, because the proxy that takes over may be using them."""
        for controller in self.controllers.values():
            controller.scales_down_when_idle = False

    async def close(self) -> None:
        """Call this after the pools have closed, and before the store does."""
        if self.election:
            await self.election.close()

    def metrics(self) -> Iterator[Metric]:
        controllers = list(self.controllers.items())
        phases = (((pool, controller.status.phase), 1) for pool, controller in controllers)
        yield family(
            "gauge", "pool_phase", "1 for a scale-from-zero pool's current phase.", "pool phase", phases
        )
        runs = (
            ((pool, *outcome), controller.activations.counts[outcome])
            for pool, controller in controllers
            for outcome in product(("up", "down"), ("ok", "failed"))
        )
        yield family("counter", "activations", "Runs of the pool's activator.", "pool action result", runs)

    def _warn_of_unwakeable_pools(self, config: Config) -> None:
        if len(config.pools) == 1:
            return  # A model that names no pool goes to the only one.
        named = {model.pool for model in config.models.values()}
        named |= {target.pool for model in config.models.values() for target in model.targets}
        for name in config.pools:
            if name in self.controllers and name not in named:
                log.warning(
                    "No entry of `models` names the pool %s, so no request can wake it before it has listed "
                    "its models once",
                    name,
                )


class PoolScaling:
    """Gives one pool a controller for as long as its config has the plugin.

    A reload may build a new plugin, but the controller stays, so no phase and no waiting request is lost.
    """

    def __init__(
        self, scaling: Scaling, pool: Pool, monitor: PoolMonitor, first_poll: Callable[[], Awaitable[None]]
    ) -> None:
        self._scaling = scaling
        self._pool = pool
        self._monitor = monitor
        self._first_poll = first_poll
        self._controller: Controller | None = None
        self._stopped_controller: Controller | None = None

    def prepare(self, plugins: Sequence[object]) -> None:
        """Takes the pre-schedule plugins of the next config, before its endpoints are first probed.

        That probe must neither pass a sleeping engine nor warn of a stopped one.
        """
        plugin = _find_plugin(plugins)
        if _uses_sleep_mode(plugin):
            self._monitor.set_sleep_check(True)
        if plugin and not self._controller:
            self._pool.phase = Phase.STARTING
            self._pool.is_dormant = True
            self._monitor.set_expect_down(True)

    def switch(self, plugins: Sequence[object]) -> None:
        """Puts the pre-schedule plugins of the prepared config to work."""
        plugin = _find_plugin(plugins)
        self._monitor.set_sleep_check(_uses_sleep_mode(plugin))
        if plugin:
            controller = self._controller or self._start_controller(plugin)
            controller.configure(plugin.policy)
            plugin.room = controller.room
        elif self._controller:
            self._stop_controller(self._controller)

    def retire(self, remove_endpoints: Callable[[], None]) -> None:
        """Stops scaling a pool that is going away, and frees its place in its group."""
        if self._controller:
            # The endpoints go first. Otherwise the waiting requests would be released to sleeping engines.
            remove_endpoints()
            self.switch(())

    async def close_stopped(self) -> None:
        """Waits for a controller that `switch` or `retire` has stopped, whose activator may still run."""
        stopped = self._stopped_controller
        self._stopped_controller = None
        if stopped:
            await stopped.close()

    def _start_controller(self, plugin: ScaleFromZero) -> Controller:
        scaling = self._scaling
        controller = Controller(
            self._pool, self._monitor, scaling.queue, scaling.groups, plugin.policy, scaling.election
        )
        self._controller = controller
        scaling.controllers[self._pool.name] = controller
        controller.start(self._fresh_poll)
        return controller

    def _stop_controller(self, controller: Controller) -> None:
        del self._scaling.controllers[self._pool.name]
        self._controller = None
        self._stopped_controller = controller
        controller.stop()

    async def _fresh_poll(self) -> None:
        """When a reload adds the plugin, the first poll is long past, so a new one follows it."""
        await self._first_poll()
        await self._monitor.poll_now()


def _find_plugin(plugins: Sequence[object]) -> ScaleFromZero | None:
    return next((plugin for plugin in plugins if isinstance(plugin, ScaleFromZero)), None)


def _uses_sleep_mode(plugin: ScaleFromZero | None) -> bool:
    return plugin is not None and isinstance(plugin.policy.activator, VllmSleepActivator)
