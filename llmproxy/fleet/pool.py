"""A pool's endpoints, and which of them can serve a model now."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Protocol

from llmproxy.config.schema import PoolConfig
from llmproxy.fleet.access import AccessState, without_set_aside
from llmproxy.fleet.adapters import cache_name
from llmproxy.fleet.cache_view import CacheView
from llmproxy.fleet.checks import Checks
from llmproxy.fleet.endpoint import Endpoint, RankLimit
from llmproxy.fleet.estimates import TokenLength
from llmproxy.fleet.health import State
from llmproxy.fleet.merged_models import MergedModels
from llmproxy.fleet.prefill import Pace
from llmproxy.fleet.rank import Rank
from llmproxy.fleet.rests import Rests
from llmproxy.fleet.roles import decodes
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.model_list import ListedModel, base_of_adapter, possible_bases

_LEFT, _RELOAD = "discovery", "reload"
_STRONGEST_OVERRIDE_FIRST = (State.DRAINING, State.ASLEEP, State.STARTING)
_MAX_CACHED_MODELS = 1024
_RANK_LIMIT_LASTS = 300.0  # Nothing else shows that the server has scaled up again.


class Extractor(Protocol):
    def extract(self, spec: EndpointSpec) -> Mapping[str, str]:
        """Gives an endpoint's attributes, whenever it appears or changes. They replace the earlier ones."""
        ...


class Serving(tuple[Endpoint, ...]):
    """All of a pool's endpoints for one model. A request that waits with these also sees later ones."""

    __slots__ = ()


class Pool:
    """Public for plugins: name, endpoints, serving."""

    def __init__(self, name: str, config: PoolConfig, clock: Callable[[], float] = monotonic) -> None:
        self.name = name
        self.clock = clock
        self.config = config
        self.max_in_flight = config.max_in_flight
        self.checks = Checks()  # The monitor replaces this while it polls the pool.
        self.rests = Rests(config.ejection)
        self.token_length = TokenLength()
        self.pace = Pace()
        self.cache = CacheView(self.token_length)
        self.is_short_of_cache = False  # Requests are being held for the cache.
        self.held = {"cache": 0, "fairness": 0, "background": 0}  # How many are held now, by reason.
        self.has_line = False  # Some requests are in the wait queue.
        self.background = 0  # The background requests that are queued or in flight.
        self.by_name: dict[str, Endpoint] = {}
        self.has_ranks = False  # Some endpoint has, or once had, several data-parallel ranks.
        self.leaving: list[Endpoint] = []  # gone from discovery, with requests still running
        self._merged = MergedModels()
        self._serving_any_model: set[Endpoint] = set()
        # What the endpoints list. An emptied pool keeps its last list: those models are down, not unknown.
        self.models: Mapping[str, ListedModel] = self._merged.by_name
        self.shortest_context = math.inf  # of any model on any endpoint
        self.last_resort = True  # whether ejected endpoints get work when none is ready
        # With scale-from-zero: starting, asleep, queued, waking, awake, unready, draining or stopping.
        self.phase = ""
        self.is_dormant = False  # Scale from zero has it down or changing, so requests wait for it.
        self.busy_until = 0.0  # the latest of its endpoints'
        self.returning: tuple[Endpoint, ...] = ()
        # Called when an endpoint's state has changed, with the state before.
        self.on_state: list[Callable[[Endpoint, State], None]] = []
        # Called when a waiting request may be able to go on, with the endpoint if only that one has changed.
        self.on_capacity: list[Callable[[Endpoint | None], None]] = []
        self.on_members: list[Callable[[], None]] = []  # Called when discovery has set the members.
        self._staging = False
        self._serving: dict[str, Serving] = {}
        self._cache_names: dict[str, str] = {}  # By the name of a listed adapter.

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        return list(self.by_name.values())

    @property
    def in_flight(self) -> int:
        return sum(endpoint.in_flight for endpoint in (*self.by_name.values(), *self.leaving))

    @property
    def takes_any_name(self) -> bool:
        if self.config.accept_unlisted or not self._merged.is_any_listed:
            return self.config.accept_unlisted or bool(self._serving_any_model)
        # Beside servers that list their models, one that refuses our key must not draw all other names.
        return any(each.health.access.state is not AccessState.REFUSING for each in self._serving_any_model)

    def base_of_adapter(self, name: str) -> str | None:
        """The listed model that `name` asks for, if it is a `base:adapter` that an endpoint takes."""
        if not any(base in self.models for base in possible_bases(name)):
            return None
        lists = (self.models, *(endpoint.models or {} for endpoint in self.by_name.values()))
        return next(filter(None, (base_of_adapter(name, models) for models in lists)), None)

    def serving(self, model: str) -> Sequence[Endpoint]:
        """The ready endpoints that serve `model`, or else the ejected ones that do."""
        found = self._serving.get(model)
        if found is None:
            if len(self._serving) >= _MAX_CACHED_MODELS:
                self._serving.clear()
            found = self._serving[model] = Serving(self.usable(self.by_name.values(), model))
        return found

    def cache_name(self, model: str) -> str:
        """What the model's cached prompts are filed under."""
        listed = self.models.get(model)
        if not (listed and listed.version):
            return model
        if model not in self._cache_names:
            self._cache_names[model] = cache_name(model, (each.models for each in self.by_name.values()))
        return self._cache_names[model]

    def can_serve(self, model: str) -> bool:
        """A pool that scales from zero can also serve after a wait."""
        serving = self.serving(model)
        return (bool(serving) and serving[0].state is State.READY) or self.is_dormant

    def usable(self, endpoints: Iterable[Endpoint], model: str) -> list[Endpoint]:
        able = [endpoint for endpoint in endpoints if endpoint.serves(model) and decodes(endpoint)]
        ready = [endpoint for endpoint in able if endpoint.state is State.READY]
        if ready or not self.last_resort:
            return without_set_aside(ready)
        return without_set_aside([endpoint for endpoint in able if endpoint.state is State.EJECTED])

    def record_scrape(self, endpoint: Endpoint, metrics: EngineMetrics, now: float) -> None:
        restarts = endpoint.restarts
        endpoint.record_scrape(metrics, now)
        limit = endpoint.rank_limit
        if limit and (
            limit.listed != len(metrics.ranks) or now > limit.until or endpoint.restarts > restarts
        ):
            limit = endpoint.rank_limit = None
        self._set_ranks(endpoint, limit.ranks if limit else len(metrics.ranks))
        self.cache.scraped(endpoint, now)
        for rank, of_rank in zip(endpoint.ranks, metrics.ranks.values(), strict=False):
            rank.record_scrape(of_rank, now)
            self.cache.scraped(rank, now)

    def limit_ranks(self, endpoint: Endpoint, count: int, now: float) -> None:
        if count < len(endpoint.ranks):
            listed = endpoint.rank_limit.listed if endpoint.rank_limit else len(endpoint.ranks)
            endpoint.rank_limit = RankLimit(count, listed, now + _RANK_LIMIT_LASTS)
            self._set_ranks(endpoint, count)

    def _set_ranks(self, endpoint: Endpoint, count: int) -> None:
        """vLLM adds and removes ranks at the end, so the others keep what is known of them."""
        count = count if count > 1 else 0
        if count == len(endpoint.ranks):
            return
        added = (Rank(endpoint, rank, self.pace) for rank in range(len(endpoint.ranks), count))
        endpoint.ranks = (*endpoint.ranks[:count], *added)
        self.has_ranks |= count > 0
        self.changed()

    def find_engine(self, engine_name: str) -> Endpoint | None:
        if endpoint := self.by_name.get(engine_name):
            return endpoint
        server = self.by_name.get(engine_name.rpartition("#")[0])
        return (
            next((rank for rank in server.ranks if rank.engine_name == engine_name), None) if server else None
        )

    def stage(self) -> None:
        """Endpoints that join from now on get no work until `configure`: they may need the next config."""
        self._staging = True

    def configure(self, config: PoolConfig) -> None:
        self.config = config
        self.max_in_flight = config.max_in_flight
        self.rests = Rests(config.ejection)  # A new key deserves a new try.
        self._staging = False
        for endpoint in self.endpoints:
            endpoint.config, endpoint.health.rules = config, config.ejection
            self.override(endpoint, _RELOAD, None)
        self.changed()

    def set_members(self, specs: Iterable[EndpointSpec], attributes: Extractor) -> None:
        """An endpoint with the same URL as before keeps all that is known of it."""
        before, self.by_name = {endpoint.url: endpoint for endpoint in self.by_name.values()}, {}
        for spec in specs:
            endpoint = before.pop(spec.url, None) or self._rejoin(spec) or self._new_endpoint(spec)
            endpoint.spec, endpoint.name, endpoint.attributes = spec, spec.name, attributes.extract(spec)
            self.by_name[spec.name] = endpoint
        for endpoint in before.values():
            endpoint.overrides[_LEFT] = State.DRAINING
            self._merged.update(endpoint, None)
            self._serving_any_model.discard(endpoint)
            if endpoint.in_flight:
                self.leaving.append(endpoint)
            else:
                endpoint.forget_cache()
        moves = [(endpoint, _settle(endpoint)) for endpoint in (*before.values(), *self.by_name.values())]
        self._find_returning()
        self.models_changed()
        for endpoint, earlier in moves:
            self._announce(endpoint, earlier)
        for callback in self.on_members:
            callback()

    def _new_endpoint(self, spec: EndpointSpec) -> Endpoint:
        endpoint = Endpoint(spec, self.config, self.pace)
        endpoint.pool_models = self.models
        if self._staging:
            endpoint.overrides[_RELOAD] = State.STARTING
        return endpoint

    def _rejoin(self, spec: EndpointSpec) -> Endpoint | None:
        """One that left and is back before its streams ended must not look idle."""
        for endpoint in self.leaving:
            if endpoint.url == spec.url:
                self.leaving.remove(endpoint)
                del endpoint.overrides[_LEFT]
                endpoint.config, endpoint.health.rules = self.config, self.config.ejection
                return endpoint
        return None

    def override(self, endpoint: Endpoint, by: str, state: State | None) -> None:
        """Keeps an endpoint draining or asleep, until the same party passes None."""
        if state is None:
            endpoint.overrides.pop(by, None)
        else:
            endpoint.overrides[by] = state
        self.refresh(endpoint)

    def refresh(self, endpoint: Endpoint) -> None:
        """Takes in a change of the endpoint's health or overrides, if there was one."""
        earlier = _settle(endpoint)
        returning_changed = endpoint.health.returning != (endpoint in self.returning)
        if returning_changed:
            self._find_returning()
        if returning_changed or earlier is not endpoint.state:
            self.changed()
            self._announce(endpoint, earlier)

    def pass_over(self, endpoint: Endpoint, until: float) -> None:
        """Lets the others go first. The endpoint still gets the requests that no other can take."""
        endpoint.health.busy_until = until
        self.busy_until = max(self.busy_until, until)

    def released(self, endpoint: Endpoint) -> None:
        if self.leaving and not endpoint.in_flight and endpoint in self.leaving:
            self.leaving.remove(endpoint)
            endpoint.forget_cache()
        for callback in self.on_capacity:
            callback(endpoint)

    def models_changed(self, endpoint: Endpoint | None = None) -> None:
        """Takes in the model list of one member, or of all. A list is replaced and never edited."""
        for member in [endpoint] if endpoint else self.by_name.values():
            self._merged.update(member, member.models)
            if member.models is None:
                self._serving_any_model.add(member)
            else:
                self._serving_any_model.discard(member)
        if self._merged.unlisted and self._may_forget_models():
            self._merged.forget_unlisted()
        self.shortest_context = self._merged.shortest_context
        self._cache_names.clear()
        self.changed()

    def model_names(self) -> Sequence[str]:
        """The names in `models`, in the order of the endpoints."""
        return self._merged.names(self.by_name.values())

    def _may_forget_models(self) -> bool:
        if self.is_dormant:
            # Its endpoints leave and come back one by one, and each model must still be able to wake it.
            return self._merged.is_any_listed and len(self._merged.unlisted) >= _MAX_CACHED_MODELS
        endpoints = self.by_name.values()
        return self._merged.is_any_listed or any(each.health.state is State.READY for each in endpoints)

    def changed(self) -> None:
        self._serving.clear()
        for callback in self.on_capacity:
            callback(None)

    def _find_returning(self) -> None:
        self.returning = tuple(endpoint for endpoint in self.by_name.values() if endpoint.health.returning)

    def _announce(self, endpoint: Endpoint, earlier: State) -> None:
        if earlier is not endpoint.state:
            for callback in self.on_state:
                callback(endpoint, earlier)


def _settle(endpoint: Endpoint) -> State:
    """Brings `state` up to date, and gives the earlier one."""
    earlier, overrides = endpoint.state, endpoint.overrides
    if overrides:
        endpoint.state = min(overrides.values(), key=_STRONGEST_OVERRIDE_FIRST.index)
    else:
        endpoint.state = endpoint.health.state
    return earlier
