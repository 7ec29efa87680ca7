"""A config with all its plugins and certificates built, and nothing started.

Whatever can be wrong with a config is found here, before anything that runs is touched. Loading a plan reads
files and imports plugins, so it must not be done on a running event loop.
"""

import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from llmproxy.admission.contracts import PreSchedule
from llmproxy.app.certificate import load_certificate
from llmproxy.config.errors import ConfigError, under
from llmproxy.config.loading import ConfigSource
from llmproxy.config.schema import Config, PoolConfig, Split
from llmproxy.config.tls import client_context
from llmproxy.discovery.contract import Discovery
from llmproxy.fleet.pool import Extractor
from llmproxy.registry import Builder, Stages, build_all, build_stages
from llmproxy.scale_from_zero.lifecycle import check_plugins
from llmproxy.scheduling.presets import PREFILL_DEFAULT

T = TypeVar("T")


@dataclass(frozen=True)
class Built(Generic[T]):
    """What was built from one key of a pool's config.

    A reload keeps it, and so its plugins' state, while that key is unchanged.
    """

    config: object
    value: T
    plugins: Sequence[object]  # It includes plugins inside other plugins, such as an activator.


@dataclass(frozen=True)
class PoolPlan:
    config: PoolConfig
    discovery: list[Discovery]
    extractors: Built[list[Extractor]]
    pre_schedule: Built[PreSchedule]
    scheduler: Built[Stages]
    prefill_scheduler: Built[Stages]  # It is empty in a pool without `split`.
    authorities: str  # The content of the file `ca`, or empty.

    @property
    def api_key(self) -> str | None:
        return self.config.api_key.get_secret_value() if self.config.api_key else None

    @property
    def plugins(self) -> list[object]:
        """All the plugins whose hooks are called."""
        return [*self.first_pass_plugins, *self.prefill_scheduler.plugins]

    @property
    def first_pass_plugins(self) -> list[object]:
        """Those that are told of a request's own pick, and not of the pick for its prefill."""
        return [*self.extractors.plugins, *self.pre_schedule.plugins, *self.scheduler.plugins]


@dataclass(frozen=True)
class Plan:
    config: Config
    pools: dict[str, PoolPlan]
    tls: ssl.SSLContext | None


def load_plan(source: ConfigSource) -> Plan:
    try:
        config = source.load()
        pools = {}
        for name, pool in config.pools.items():
            with under("pools", name):
                pools[name] = _plan_pool(pool, source.folder)
                with under("pre_schedule"):
                    check_plugins(pools[name].pre_schedule.plugins, config)
        with under("tls"):
            return Plan(config, pools, load_certificate(config.tls) if config.tls else None)
    except ConfigError as error:
        error.source = str(source.path or "")
        raise


def _plan_pool(config: PoolConfig, folder: Path) -> PoolPlan:
    def build_key(key: str, make: Callable[[Builder, Any], T]) -> Built[T]:
        builder = Builder(folder)
        spec = getattr(config, key)
        with under(key):
            return Built(spec, make(builder, spec), builder.built)

    with under("ca"):
        authorities = _read_authorities(config.ca) if config.ca else ""
    return PoolPlan(
        config=config,
        discovery=build_key("discovery", lambda build, specs: build_all(build, "discovery", specs)).value,
        extractors=build_key("extractors", lambda build, specs: build_all(build, "extractor", specs)),
        pre_schedule=build_key("pre_schedule", lambda build, spec: build("pre_schedule", spec)),
        scheduler=build_key("scheduler", build_stages),
        prefill_scheduler=_plan_prefill(config.split, folder),
        authorities=authorities,
    )


def _plan_prefill(split: Split | None, folder: Path) -> Built[Stages]:
    if split is None:
        return Built(None, Stages([], []), ())
    builder = Builder(folder)
    spec = dict(PREFILL_DEFAULT) if split.scheduler is None else split.scheduler
    with under("split", "scheduler"):
        return Built(spec, build_stages(builder, spec), builder.built)


def _read_authorities(ca: Path) -> str:
    try:
        client_context(ca)
        return ca.read_text("ascii", errors="ignore")  # Only a comment can have other characters.
    except OSError as error:
        raise ConfigError(f"cannot load {ca} ({error.strerror}); name a file of PEM certificates") from None
