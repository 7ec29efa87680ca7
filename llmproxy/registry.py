"""Every built-in plugin by kind and type, and how a plugin is built from its config.

A plugin's constructor is its schema: each keyword parameter is a config key, read as its annotation says.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, create_model

from llmproxy.config.errors import ConfigError, Problem, suggest, under, validate
from llmproxy.config.schema import SchedulerConfig
from llmproxy.config.values import Context, Section
from llmproxy.scheduling.contracts import Filter
from llmproxy.scheduling.presets import PRESETS
from llmproxy.scheduling.scheduler import WeightedScorer

ENTRY_POINT_GROUP = "llmproxy.plugins"

# The table holds import paths and not classes, so that only the plugins in use are imported.
BUILT_IN: Mapping[str, Mapping[str, str]] = MappingProxyType(
    {
        "discovery": {
            "static": "llmproxy.discovery.static:StaticDiscovery",
            "file": "llmproxy.discovery.file:FileDiscovery",
            "dns": "llmproxy.discovery.dns:DnsDiscovery",
            "kubernetes": "llmproxy.discovery.kubernetes:KubernetesDiscovery",
            "api": "llmproxy.discovery.api:ApiDiscovery",
        },
        "extractor": {
            "topology": "llmproxy.fleet.topology:TopologyExtractor",
        },
        "pre_schedule": {
            "ready": "llmproxy.admission.contracts:Ready",
            "scale-from-zero": "llmproxy.scale_from_zero.plugin:ScaleFromZero",
        },
        "activator": {
            "command": "llmproxy.scale_from_zero.activators.command:CommandActivator",
            "webhook": "llmproxy.scale_from_zero.activators.webhook:WebhookActivator",
            "vllm-sleep": "llmproxy.scale_from_zero.activators.vllm_sleep:VllmSleepActivator",
            "kubernetes": "llmproxy.scale_from_zero.activators.kubernetes:KubernetesActivator",
        },
        "filter": {
            "low-queue": "llmproxy.scheduling.filters.load:LowQueue",
            "has-capacity": "llmproxy.scheduling.filters.load:HasCapacity",
            "least-queue": "llmproxy.scheduling.filters.load:LeastQueue",
            "least-kv-cache": "llmproxy.scheduling.filters.load:LeastKvCache",
            "lora-affinity": "llmproxy.scheduling.filters.lora:LoraAffinity",
            "context-length": "llmproxy.scheduling.filters.context_length:ContextLength",
            "topology-affinity": "llmproxy.scheduling.filters.topology:TopologyAffinity",
            "shed-when-saturated": "llmproxy.scheduling.filters.shed:ShedWhenSaturated",
            "shed": "llmproxy.scheduling.filters.shed:Shed",
            "branch": "llmproxy.scheduling.filters.tree:Branch",
            "criticality": "llmproxy.scheduling.filters.tree:CriticalityAmong",
        },
        "scorer": {
            "prefill-cost": "llmproxy.scheduling.scorers.prefill_cost:PrefillCost",
            "session-affinity": "llmproxy.scheduling.scorers.session_affinity:SessionAffinity",
            "topology-locality": "llmproxy.scheduling.scorers.topology_locality:TopologyLocality",
            "load-variation-risk": "llmproxy.scheduling.scorers.load_variation_risk:LoadVariationRisk",
            "prefix-cache": "llmproxy.scheduling.scorers.simple:PrefixCache",
            "queue-depth": "llmproxy.scheduling.scorers.simple:QueueDepth",
            "kv-cache": "llmproxy.scheduling.scorers.simple:KvCache",
            "least-requests": "llmproxy.scheduling.scorers.simple:LeastRequests",
            "round-robin": "llmproxy.scheduling.scorers.round_robin:RoundRobin",
        },
    }
)
_REQUIRED_METHOD = MappingProxyType(
    {
        "discovery": "watch",
        "extractor": "extract",
        "pre_schedule": "candidates",
        "activator": "up",
        "filter": "filter",
        "scorer": "score",
    }
)


class _Parameters(Section):
    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())


class _Weight(Section):
    weight: float = 1.0


class Stages(NamedTuple):
    filters: list[Filter]
    scorers: list[WeightedScorer]


def type_name(plugin: object) -> str:
    """Gives a `type` that builds this plugin: its built-in name, or else its import path."""
    path = f"{type(plugin).__module__}:{type(plugin).__qualname__}"
    return next((name for table in BUILT_IN.values() for name, own in table.items() if own == path), path)


@cache
def parameters_of(factory: Callable[..., object]) -> type[Section]:
    """Makes a pydantic model of the constructor's parameters."""
    constructor = getattr(factory, "__init__", factory) if isinstance(factory, type) else factory
    hints = get_type_hints(constructor, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = ... if parameter.default is parameter.empty else parameter.default
            inferred = type(default) if isinstance(default, bool | int | float) else Any
            fields[name] = (hints.get(name, inferred), default)
    return create_model(factory.__name__, __base__=_Parameters, **fields)


class Builder:
    """Remembers what it built, plugins inside plugins included, so that their hooks can be called."""

    def __init__(self, folder: Path) -> None:
        self.context = Context(folder, self)
        self.built: list[object] = []

    def __call__(self, kind: str, spec: object) -> Any:
        given = _as_mapping(spec)
        name = given.pop("type", None)
        if not isinstance(name, str):
            raise ConfigError(f"needs a `type`; use one of: {', '.join(BUILT_IN[kind])}")
        factory = _import_factory(kind, name)
        try:
            parameters = validate(parameters_of(factory), given, self.context)
            arguments = {key: value for key, value in parameters if key in parameters.model_fields_set}
            plugin = factory(**arguments)
        except ConfigError:
            raise
        except ValueError as error:
            raise ConfigError(str(error)) from None
        except Exception as error:
            raise ConfigError(f"the plugin {name} could not be built: {error!r}") from None
        method = _REQUIRED_METHOD[kind]
        if not callable(getattr(plugin, method, None)):
            raise _bad_type(f"{name} is no {kind}: it has no method `{method}`")
        self.built.append(plugin)
        return plugin


def build_all(build: Builder, kind: str, specs: Sequence[object]) -> list[Any]:
    plugins = []
    for index, spec in enumerate(specs):
        with under(index):
            plugins.append(build(kind, spec))
    return plugins


def build_stages(build: Builder, spec: object) -> Stages:
    """`spec` is a pool's `scheduler`: the name of a preset, or its own filters and scorers."""
    if isinstance(spec, str) and spec not in PRESETS:
        raise ConfigError(f"there is no preset {spec!r}; {suggest(spec, PRESETS)}")
    config = validate(SchedulerConfig, PRESETS[spec] if isinstance(spec, str) else spec, build.context)
    with under("filters"):
        filters = build_all(build, "filter", config.filters)
    scorers = []
    for index, scorer in enumerate(config.scorers):
        # The weight is written among the scorer's parameters, but belongs to the scheduler.
        given = dict(scorer) if isinstance(scorer, dict) else {"type": scorer}
        with under("scorers", index):
            weight = validate(_Weight, {"weight": given.pop("weight", 1)}, build.context).weight
            scorers.append(WeightedScorer(build("scorer", given), weight))
    return Stages(filters, scorers)


def _as_mapping(spec: object) -> dict[str, Any]:
    """A plugin is written as a mapping, or as its type alone."""
    if isinstance(spec, str):
        return {"type": spec}
    return dict(spec) if isinstance(spec, dict) else {}


def _import_factory(kind: str, name: str) -> Callable[..., object]:
    path = _import_path(kind, name)
    try:
        factory: Callable[..., object] = resolve_name(path)
    except Exception as error:  # Importing runs the plugin's own code, which may raise anything.
        raise _bad_type(f"cannot import {path}: {error!r}; is it installed?") from None
    return factory


def _import_path(kind: str, name: str) -> str:
    if name in BUILT_IN[kind]:
        return BUILT_IN[kind][name]
    if ":" in name:
        return name
    installed = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name in installed:
        return installed[name]
    other_kind = next((other for other, table in BUILT_IN.items() if name in table), None)
    fix = f"that is a {other_kind}" if other_kind else suggest(name, [*BUILT_IN[kind], *installed])
    raise _bad_type(f"there is no {kind} {name!r}; {fix}")


def _bad_type(text: str) -> ConfigError:
    return ConfigError([Problem(("type",), text)])
