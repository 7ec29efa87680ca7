"""A config with all its plugins and certificates built, and nothing started.

Whatever can be wrong with a config is found here, before anything that runs is touched. It blocks.
"""

import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from llmproxy.admission.contracts import PreSchedule
from llmproxy.config.errors import ConfigError, suggest, under, validate
from llmproxy.config.loading import ConfigSource
from llmproxy.config.schema import Config, PoolConfig, SchedulerConfig, Tls
from llmproxy.config.values import Section
from llmproxy.discovery.contract import Discovery
from llmproxy.fleet.pool import Extractor
from llmproxy.registry import Builder
from llmproxy.scale_from_zero.lifecycle import check_plugins
from llmproxy.scheduling.contracts import Filter
from llmproxy.scheduling.presets import PRESETS
from llmproxy.scheduling.scheduler import WeightedScorer

T = TypeVar("T")


@dataclass(frozen=True)
class Part(Generic[T]):
    """A reload keeps a part, and so its plugins' state, when its config is as before."""

    config: object
    value: T
    plugins: Sequence[object]


class Stages(NamedTuple):
    filters: list[Filter]
    scorers: list[WeightedScorer]


@dataclass(frozen=True)
class PoolPlan:
    config: PoolConfig
    discovery: list[Discovery]
    extractors: Part[list[Extractor]]
    pre_schedule: Part[PreSchedule]
    scheduler: Part[Stages]
    tls: ssl.SSLContext | None

    @property
    def api_key(self) -> str | None:
        return self.config.api_key.get_secret_value() if self.config.api_key else None


@dataclass(frozen=True)
class Plan:
    config: Config
    pools: dict[str, PoolPlan]
    tls: ssl.SSLContext | None


class _Weight(Section):
    weight: float = 1.0


def load_plan(source: ConfigSource) -> Plan:
    try:
        config, pools = source.load(), {}
        for name, pool in config.pools.items():
            with under("pools", name):
                pools[name] = _plan_pool(pool, source.folder)
                with under("pre_schedule"):
                    check_plugins(pools[name].pre_schedule.plugins, config)
        with under("tls"):
            return Plan(config, pools, _listener_tls(config.tls) if config.tls else None)
    except ConfigError as error:
        error.source = str(source.path or "")
        raise


def _plan_pool(config: PoolConfig, folder: Path) -> PoolPlan:
    def part(key: str, make: Callable[[Builder, Any], T]) -> Part[T]:
        builder, spec = Builder(folder), getattr(config, key)
        with under(key):
            return Part(spec, make(builder, spec), builder.built)

    with under("ca"):
        tls = _upstream_tls(config.ca) if config.ca else None
    return PoolPlan(
        config,
        part("discovery", lambda build, specs: _each(build, "discovery", specs)).value,
        part("extractors", lambda build, specs: _each(build, "extractor", specs)),
        part("pre_schedule", lambda build, spec: build("pre_schedule", spec)),
        part("scheduler", build_stages),
        tls,
    )


def _each(build: Builder, kind: str, specs: Sequence[object]) -> list[Any]:
    plugins = []
    for index, spec in enumerate(specs):
        with under(index):
            plugins.append(build(kind, spec))
    return plugins


def build_stages(build: Builder, spec: object) -> Stages:
    if isinstance(spec, str) and spec not in PRESETS:
        raise ConfigError(f"there is no preset {spec!r}; {suggest(spec, PRESETS)}")
    config = validate(SchedulerConfig, PRESETS[spec] if isinstance(spec, str) else spec, build.context)
    with under("filters"):
        filters = _each(build, "filter", config.filters)
    scorers = []
    for index, scorer in enumerate(config.scorers):
        given = dict(scorer) if isinstance(scorer, dict) else {"type": scorer}
        with under("scorers", index):
            weight = validate(_Weight, {"weight": given.pop("weight", 1)}, build.context).weight
            scorers.append(WeightedScorer(build("scorer", given), weight))
    return Stages(filters, scorers)


def _upstream_tls(ca: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise ConfigError(f"cannot load {ca} ({error.strerror}); name a file of PEM certificates") from None


def _listener_tls(files: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(files.cert, files.key, password=b"")  # no password: never prompt for one
    except OSError as error:
        fix = "name a PEM certificate and its unencrypted key"
        raise ConfigError(f"cannot load {files.cert} and {files.key} ({error.strerror}); {fix}") from None
    return context
