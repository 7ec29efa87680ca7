"""Which pool serves a model name, and under what name its endpoints know it."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from llmproxy.config.schema import Criticality, ModelConfig, Target
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.errors import Refused, quoted

# The metric label of every name that neither the config nor a back end gave us.
UNLISTED = "(unlisted)"
_NAMES_IN_ERROR = 50
_CACHED_NAMES = 1024


class Resolution(NamedTuple):
    pool: Pool
    target: str
    criticality: Criticality
    label: str  # from a bounded set, unlike what clients send


class Catalog:
    def __init__(self, models: Mapping[str, ModelConfig], pools: Mapping[str, Pool]) -> None:
        self._pools = pools
        self._exposed = [pool for pool in pools.values() if pool.config.expose_models]
        # Making one takes longer than all the rest of a look-up.
        self._listed = lru_cache(_CACHED_NAMES)(
            lambda pool, name: Resolution(pool, name, Criticality.STANDARD, name)
        )
        self._configured = {
            alias: model if model.targets else model.model_copy(update={"targets": (Target(name=name),)})
            for name, model in models.items()
            for alias in (name, *model.aliases)
        }

    def is_weighted(self, name: str) -> bool:
        return name in self._configured and len(self._configured[name].targets) > 1

    def resolve(
        self, name: str, drawn: str = "", draw: float = 0.0, bound: bool = False
    ) -> Resolution | None:
        """`drawn` is the session's earlier `pool/target`. Without it, `draw` in [0, 1) picks one.

        A target that now weighs 0 loses its sessions, but not a request `bound` to it by a stored response.
        """
        if model := self._configured.get(name):
            target = self._choose(model, drawn, draw, bound)
            return Resolution(self._pool_of(model, target), target.name, model.criticality, name)
        for pool in self._exposed:
            if name in pool.models:
                return self._listed(pool, name)
        unlisted = self._pool_for_unlisted(name)
        return Resolution(unlisted, name, Criticality.STANDARD, UNLISTED) if unlisted else None

    def _pool_for_unlisted(self, name: str) -> Pool | None:
        if not name:
            return self._exposed[0] if self._exposed and len(self._pools) == 1 else None
        for pool in self._exposed:
            if pool.serves_any_model:
                return pool
        # While no name at all is known, the back ends are down or starting: that is a 503, not a 404.
        if self._configured or any(pool.models for pool in self._exposed):
            return None
        return next(iter(self._exposed), None)

    def _choose(self, model: ModelConfig, drawn: str = "", draw: float = 0.0, bound: bool = False) -> Target:
        if len(model.targets) == 1:
            return model.targets[0]
        live = [target for target in model.targets if target.weight]
        for target in model.targets if bound else live:
            if drawn == f"{self._pool_of(model, target).name}/{target.name}":
                return target
        left = draw * sum(target.weight for target in live)
        for target in live:
            left -= target.weight
            if left < 0:
                return target
        return live[-1]

    def _pool_of(self, model: ModelConfig, target: Target) -> Pool:
        if name := target.pool or model.pool:
            return self._pools[name]
        pools = self._pools.values()
        for pool in pools:
            if target.name in pool.models:
                return pool
        return next((pool for pool in pools if pool.serves_any_model), next(iter(pools)))

    def entries(self, allowed: Collection[str] | None) -> dict[str, Mapping[str, Any]]:
        """The merged `/v1/models`, by name."""
        merged: dict[str, Mapping[str, Any]] = {}
        for name, model in self._configured.items():
            target = self._choose(model)
            listed = self._pool_of(model, target).models.get(target.name)
            entry = {
                "object": "model",
                "created": 0,
                "owned_by": "llmproxy",
                **(listed.entry if listed else {}),
            }
            merged[name] = {**entry, "id": name}
        for pool in self._exposed:
            for name, listed in pool.models.items():
                merged.setdefault(name, listed.entry)
        return {name: entry for name, entry in merged.items() if allowed is None or name in allowed}

    def not_found(self, name: str, allowed: Collection[str] | None) -> Refused:
        known = _listing(list(self.entries(allowed)))
        if not name:
            return Refused(400, "model_required", f"The request names no `model`. Known models: {known}.")
        return Refused(
            404, "model_not_found", f"The model {quoted(name)} does not exist. Known models: {known}."
        )


def _listing(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_IN_ERROR
    return (", ".join(names[:_NAMES_IN_ERROR]) or "none") + (f" and {more} more" if more > 0 else "")
