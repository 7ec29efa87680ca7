"""Checks that the names under `models` lead to an endpoint, which a mistyped one never does."""

from collections.abc import Iterator, Mapping

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.config.schema import Config, Target
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import quoted

_MODELS_SHOWN = 5


def check_models(config: Config, pools: Mapping[str, Pool]) -> Iterator[Finding]:
    """`pools` are those whose endpoints have all listed their models. Nothing is known of the others."""
    configured = {alias for name, model in config.models.items() for alias in (name, *model.aliases)}
    for name, model in config.models.items():
        targets = [target for target in model.targets or (Target(name=name),) if target.weight]
        wanted = [("target", target.name, target.pool or model.pool) for target in targets]
        # A fallback with no pool may be in any pool, or be another of the configured models.
        wanted += [
            ("fallback", fallback.name, fallback.pool)
            for fallback in model.fallbacks
            if fallback.pool or fallback.name not in configured
        ]
        for kind, target, pool_name in wanted:
            searched = [pool_name] if pool_name else list(config.pools)
            if not all(each in pools for each in searched):
                continue
            endpoints = [endpoint for each in searched for endpoint in pools[each].endpoints]
            if not any(endpoint.serves(target) for endpoint in endpoints):
                listed = dict.fromkeys(each for endpoint in endpoints for each in endpoint.models or ())
                shown = ", ".join(map(quoted, list(listed)[:_MODELS_SHOWN]))
                text = (
                    f"No endpoint serves its {kind} {quoted(target)}. They list {shown}. "
                    "Correct the name or the pool, or the servers' --served-model-name."
                )
                yield Finding(Level.FAULT, f"model {name}", text)
