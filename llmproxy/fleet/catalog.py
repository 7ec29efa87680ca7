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
    label: str  # It is from a bounded set, unlike what clients send.


class Fallback(NamedTuple):
    resolution: Resolution
    after: float | None
    is_target: bool  # It is another of the model's weighted targets.


def can_serve(resolution: Resolution) -> bool:
    return resolution.pool.can_serve(resolution.target)


class Catalog:
    def __init__(self, models: Mapping[str, ModelConfig], pools: Mapping[str, Pool]) -> None:
        self._pools = pools
        self._exposed = [pool for pool in pools.values() if pool.config.exposes_models]
        # Making one takes longer than all the rest of a look-up.
        self._listed = lru_cache(_CACHED_NAMES)(
            lambda pool, name: Resolution(pool, name, Criticality.STANDARD, name)
        )
        self._configured = {
            alias: model if model.targets else model.model_copy(update={"targets": (Target(name=name),)})
            for name, model in models.items()
            for alias in (name, *model.aliases)
        }
        self._model_of_alias = {alias: name for name, model in models.items() for alias in model.aliases}

    def allows(self, name: str, allowed: Collection[str] | None) -> bool:
        """Whether a key with the `allowed` models may ask for this name.

        A model brings its aliases. An alias brings only itself, since it may later lead to another model.
        """
        return allowed is None or name in allowed or self._model_of_alias.get(name, name) in allowed

    def check_allowed(self, name: str, allowed: Collection[str] | None) -> None:
        if not self.allows(name, allowed):
            names = ", ".join(sorted(allowed or ())) or "none"
            message = f"This key may not use {quoted(name)}. It may use: {names}."
            raise Refused(403, "model_not_allowed", message)

    def is_weighted(self, name: str) -> bool:
        return name in self._configured and len(self._configured[name].targets) > 1

    def has_fallbacks(self, name: str) -> bool:
        """Weighted targets count, since they stand in for each other."""
        model = self._configured.get(name)
        return model is not None and (bool(model.fallbacks) or len(model.targets) > 1)

    def fallbacks(self, chosen: Resolution, allowed: Collection[str] | None) -> list[Fallback]:
        """What may stand in for the chosen target, in order. `allowed` are the models of the client's key."""
        model = self._configured[chosen.label]
        found = []
        for target in sorted(model.targets, key=lambda target: -target.weight):
            other = chosen._replace(pool=self._pool_of(model, target), target=target.name)
            if target.weight and other != chosen and can_serve(other):
                found.append(Fallback(other, None, is_target=True))
        for fallback in model.fallbacks:
            if allowed is None or self._may_fall_back_to(fallback.name, fallback.pool, allowed):
                pool, name = self._place_of(model, fallback.name, fallback.pool)
                found.append(
                    Fallback(chosen._replace(pool=pool, target=name), fallback.after, is_target=False)
                )
        return found

    def _may_fall_back_to(self, name: str, pool_name: str | None, allowed: Collection[str]) -> bool:
        """With a pool, the name is the endpoints' own, and not the alias that may be spelt the same."""
        if pool_name is None and (model := self._configured.get(name)):
            return any(each in allowed for each in (self._model_of_alias.get(name, name), *model.aliases))
        return name in allowed

    def _place_of(self, model: ModelConfig, name: str, pool_name: str | None) -> tuple[Pool, str]:
        """A fallback with no pool goes where a client's request for it would, or to its model's pool."""
        if pool_name is None and (found := self.resolve(name)) and found.label is not UNLISTED:
            return found.pool, found.target
        return self._pool_of(model, Target(name=name, pool=pool_name)), name

    def resolve(
        self, name: str, drawn: str = "", draw: float = 0.0, bound: bool = False
    ) -> Resolution | None:
        """`drawn` is the session's earlier `pool/target`. Without it, `draw` in [0, 1) picks one.

        A target that now weighs 0 loses its sessions, but not a request `bound` to it by a stored response.
        Such a request also stays with the fallback that made the response.
        """
        if model := self._configured.get(name):
            for fallback in model.fallbacks if bound else ():
                pool, other = self._place_of(model, fallback.name, fallback.pool)
                if drawn == f"{pool.name}/{other}":
                    return Resolution(pool, other, model.criticality, name)
            target = self._choose(model, drawn, draw, bound)
            return Resolution(self._pool_of(model, target), target.name, model.criticality, name)
        for pool in self._exposed:
            if name in pool.models:
                return self._listed(pool, name)
        unlisted = self._pool_for_unlisted(name)
        return Resolution(unlisted, name, Criticality.STANDARD, UNLISTED) if unlisted else None

    def may_have_loaded(self, name: str) -> Sequence[Pool]:
        """The pools whose lists must be read anew before a request for this name is refused."""
        if self.has_fallbacks(name):
            return ()
        found = self.resolve(name)
        if found is None:
            return self._exposed if name else ()
        pool = found.pool
        # A request that can wait for its pool to wake is not about to be refused.
        if pool.serving(found.target) or pool.phase not in ("", "awake"):
            return ()
        return [each for each in self._pools.values() if each.serving("")]

    def _pool_for_unlisted(self, name: str) -> Pool | None:
        if not name:
            return self._exposed[0] if self._exposed and len(self._pools) == 1 else None
        for pool in self._exposed:
            if pool.base_of_adapter(name):
                return pool
        for pool in self._exposed:
            if pool.takes_any_name:
                return pool
        # While no name at all is known, the back ends are down or starting: that is a 503, not a 404.
        if self._configured or any(pool.models for pool in self._exposed):
            return None
        return next(iter(self._exposed), None)

    def _choose(self, model: ModelConfig, drawn: str = "", draw: float = 0.0, bound: bool = False) -> Target:
        if len(model.targets) == 1:
            return model.targets[0]
        weighted = [target for target in model.targets if target.weight]
        live = [each for each in weighted if self._pool_of(model, each).can_serve(each.name)] or weighted
        for target in model.targets if bound else live:
            if drawn == f"{self._pool_of(model, target).name}/{target.name}":
                return target
        # Only those who drew a target that is down draw again, so that nobody else changes targets.
        target, draw = _draw(weighted, draw)
        return target if target in live else _draw(live, draw)[0]

    def _pool_of(self, model: ModelConfig, target: Target) -> Pool:
        if name := target.pool or model.pool:
            return self._pools[name]
        pools = [pool for pool in self._pools.values() if not pool.config.external] or self._pools.values()
        for pool in pools:
            if target.name in pool.models or pool.base_of_adapter(target.name):
                return pool
        return next((pool for pool in pools if pool.takes_any_name), next(iter(pools)))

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
            for name in pool.model_names():
                merged.setdefault(name, pool.models[name].entry)
        return {name: entry for name, entry in merged.items() if self.allows(name, allowed)}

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


def _draw(targets: Sequence[Target], draw: float) -> tuple[Target, float]:
    """Also gives where in its target's share the draw fell, which is as good as a new draw."""
    left = draw * sum(target.weight for target in targets)
    for target in targets:
        if left < target.weight:
            return target, left / target.weight
        left -= target.weight
    return targets[-1], 0.0
