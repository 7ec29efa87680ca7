"""Describes what a config resolves to, for `llmproxy check`. The text holds no secret."""

from collections.abc import Iterator, Sequence

from llmproxy.app.plan import PoolPlan, load_plan
from llmproxy.config.errors import ConfigError, under
from llmproxy.config.loading import ConfigSource
from llmproxy.config.schema import Auth, Config, ModelConfig
from llmproxy.discovery.contract import Discovery
from llmproxy.discovery.file import FileDiscovery
from llmproxy.discovery.static import StaticDiscovery
from llmproxy.fleet.roles import Role, label_problems, labelled_role
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.registry import Stages, type_name
from llmproxy.storage.location import data_folder
from llmproxy.tenants.bucket import BUDGETS

_KEY_LIMITS = ("max_concurrent", "weight", "over_limit", *(budget.name for budget in BUDGETS))


def summarize(source: ConfigSource) -> str:
    plan = load_plan(source)
    config = plan.config
    lines = [
        f"listen: {'https' if plan.tls else 'http'}://{config.listen}",
        *_describe_keys(config.auth),
        f"admin: {config.admin.listen or 'off'}{', with a key' if config.admin.key else ''}",
        f"state: {'shared' if config.state.url else 'in memory'}",
        f"data folder: {data_folder(config) or 'none'}",
        *([f"record: {config.record.path}"] if config.record.path else []),
        f"sessions: header {config.sessions.header}, ttl {config.sessions.ttl:g}s",
    ]
    try:
        for name, pool in plan.pools.items():
            with under("pools", name):
                lines += [f"pool {name}:", *(f"  {line}" for line in _describe_pool(pool, config))]
    except ConfigError as error:
        error.source = str(source.path or "")
        raise
    lines += [_describe_model(name, model) for name, model in config.models.items()]
    return "\n".join([*lines, "The config is valid."])


def _describe_keys(auth: Auth) -> Iterator[str]:
    without_keys = (
        "none, so nobody may call"
        if auth.required
        else "none, so anyone may call, unless the admin API has made some"
    )
    yield f"client keys: {', '.join(key.name for key in auth.keys) or without_keys}"
    for key in auth.keys:
        if limits := key.model_dump(include=set(_KEY_LIMITS), exclude_defaults=True):
            yield f"  {key.name}: {', '.join(f'{name} {value}' for name, value in limits.items())}"


def _describe_pool(plan: PoolPlan, config: Config) -> Iterator[str]:
    for index, discovery in enumerate(plan.discovery):
        yield f"discovery: {discovery}"
        with under("discovery", index):
            specs = _known_endpoints(discovery)
        for spec in specs:
            labels = "".join(f" {name}={value}" for name, value in spec.labels.items())
            yield f"  {spec.name} at {spec.url}{labels}"
            if plan.config.split:
                yield from (f"    warning: {problem}" for problem in label_problems(spec))
            elif labelled_role(spec) is Role.PREFILL:
                yield "    warning: It will get plain requests, as its pool has no `split`. Add `split: {}`."
    preset = plan.config.scheduler
    yield f"api_key: {'set' if plan.config.api_key else 'none'}"
    yield f"max_in_flight: {plan.config.max_in_flight or 'no cap'}"
    # A plugin is built after those inside it, such as its activator, so the list is reversed.
    yield f"pre_schedule: {' with '.join(map(type_name, reversed(plan.pre_schedule.plugins)))}"
    yield f"scheduler: {preset if isinstance(preset, str) else 'custom'}"
    yield from _describe_stages(plan.scheduler.value)
    if split := plan.config.split:
        which = (
            "every request" if split.connector == "sglang" else f"from {split.min_uncached} uncached tokens"
        )
        yield f"split: {split.connector}, {which}"
        yield from _describe_stages(plan.prefill_scheduler.value)
    yield "timeouts: " + ", ".join(f"{key} {seconds:g}s" for key, seconds in config.timeouts_of(plan.config))


def _describe_stages(stages: Stages) -> Iterator[str]:
    yield f"  filters: {', '.join(map(type_name, stages.filters)) or 'none'}"
    weighted = [f"{type_name(scorer)} x {weight:g}" for scorer, weight in stages.scorers]
    yield f"  scorers: {', '.join(weighted) or 'none'}"


def _known_endpoints(discovery: Discovery) -> Sequence[EndpointSpec]:
    """Gives the endpoints that can be known without the network."""
    if isinstance(discovery, FileDiscovery):
        try:
            return discovery.check()
        except ValueError as error:
            raise ConfigError(str(error)) from None
    return discovery.specs if isinstance(discovery, StaticDiscovery) else ()


def _describe_model(name: str, model: ModelConfig) -> str:
    total = sum(target.weight for target in model.targets)
    targets = [
        f"{target.name}{f' in {target.pool}' if target.pool else ''} {target.weight / total:.0%}"
        for target in model.targets
    ]
    facts = [
        model.criticality,
        f"pool {model.pool}" if model.pool else "",
        f"also called {', '.join(model.aliases)}" if model.aliases else "",
        f"sent as {', '.join(targets)}" if targets else "",
    ]
    return f"model {name}: {'; '.join(filter(None, facts))}"
