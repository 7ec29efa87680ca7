"""One back end: what discovery, the monitor and our own requests have told us about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from llmproxy.config.schema import Criticality, PoolConfig
from llmproxy.fleet.adapters import LostAdapters
from llmproxy.fleet.capacity import CacheCapacity
from llmproxy.fleet.generation import Generation
from llmproxy.fleet.health import Health, State
from llmproxy.fleet.prefill import Pace, PrefillQueue
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.model_list import ListedModel, base_of_adapter
from llmproxy.protocol.version import OLDEST

if TYPE_CHECKING:  # It needs the `events` extra.
    from llmproxy.fleet.mirror.mirror import Mirror

# This stands in for the size of a KV cache that the engine does not report.
_ASSUMED_KV_TOKENS = 256_000


class OpenLease(Protocol):
    key_name: str
    criticality: Criticality
    started_at: float
    prompt_tokens: int
    sequences: int
    awaits_prefill: bool
    stream: bool

    @property
    def awaits_token(self) -> bool: ...

    def renew(self, older_than: float, now: float) -> None: ...


class RankLimit(NamedTuple):
    """A server has refused a rank that its metrics list, as vLLM does after it has scaled down."""

    ranks: int
    listed: int  # The limit ends when the metrics list another number.
    until: float


class Endpoint:
    """Plugins may read name, url, labels, attributes, metrics, in_flight, load and saturated."""

    def __init__(self, spec: EndpointSpec, config: PoolConfig, peers: Pace) -> None:
        self.spec = spec
        self.name = spec.name
        self.url = spec.url
        self.config = config
        self.attributes: Mapping[str, str] = {}
        self.health = Health(config.ejection)
        # States that were imposed from outside, by who imposed them. They win over health.
        self.overrides: dict[str, State] = {}
        self.state = State.STARTING  # `Pool.refresh` keeps it up to date.
        # None when the list cannot be read. The endpoint is then taken to serve any model.
        self.models: Mapping[str, ListedModel] | None = {}
        self.pool_models: Mapping[str, ListedModel] = {}  # What the whole pool lists.
        self.lost_adapters = LostAdapters()
        self.in_flight = 0

        # Counters live here so that their series go when the endpoint does.
        self.requests = defaultdict[tuple[str, int], int](int)  # By model and status.
        self.ejections = 0
        self.scrape_errors = 0

        self.rank: int | None = None  # As `X-data-parallel-rank` counts. Only a `Rank` has one.
        self.ranks: Sequence[Endpoint] = ()  # It is empty unless there are several.
        self.rank_limit: RankLimit | None = None
        self.vllm_version = OLDEST  # Only a server with ranks is asked.
        self._start_engine(peers)

    def _start_engine(self, peers: Pace) -> None:
        """Sets what each rank has of its own. On a server with ranks, gauges and loads are their sums."""
        self.metrics: EngineMetrics | None = None  # None unless they are fresh.
        self._last_metrics: EngineMetrics | None = None
        self.scraped_at = 0.0

        self.prefixes = PrefixIndex()
        self.mirror: Mirror | None = None  # None unless its KV events are followed.
        self.restarts = 0
        self.capacity = CacheCapacity()
        self.kv_tokens = _ASSUMED_KV_TOKENS  # What running requests can use.
        self.cache_tokens: float = _ASSUMED_KV_TOKENS  # What the prefix cache is thought to hold.
        self.counts_hits = False
        self.new_queries = self.new_hits = 0.0  # In tokens, between the last two scrapes.

        self.prefill = PrefillQueue(peers)
        self.generation = Generation()
        self.leases: dict[OpenLease, None] = {}  # The oldest comes first.
        self.finished = 0
        self.sequences = 0  # A request with `n: 4` is in flight once, but the engine runs it four times.
        self.peer_in_flight = 0  # Other replicas' sequences.
        self.peer_prefill = 0  # Other replicas' uncached tokens.
        self.outside = 0  # Sequences that the engine reports and no replica sent.
        self._peak = self._earlier_peak = 0  # Of all replicas' sequences, in the last two scrape intervals.

    def __repr__(self) -> str:
        return f"<Endpoint {self.engine_name} {self.state}>"

    @property
    def server(self) -> "Endpoint":
        return self

    @property
    def engines(self) -> Sequence["Endpoint"]:
        """Each of these has one cache and one queue."""
        return self.ranks or (self,)

    @property
    def engine_name(self) -> str:
        """Unlike `name`, it tells a server's ranks apart."""
        return self.name

    @property
    def labels(self) -> Mapping[str, str]:
        return self.spec.labels

    @property
    def load(self) -> int:
        """Sequences on the engine, ours and others'."""
        return self.sequences + self.peer_in_flight + self.outside

    @property
    def full(self) -> bool:
        cap = self.config.max_in_flight
        return cap is not None and self.in_flight >= cap

    @property
    def saturated(self) -> bool:
        metrics, limits = self.metrics, self.config.saturation
        if metrics and metrics.waiting:
            return metrics.waiting > limits.waiting or (metrics.kv_use or 0) > limits.kv_use or self.full
        return self.full

    @property
    def cache_source(self) -> str:
        is_followed = all(engine.mirror and not engine.mirror.is_ignored for engine in self.engines)
        return "events" if is_followed else "estimate"

    @property
    def survival(self) -> float:
        """The chance that a prompt which we took to be evicted is cached after all."""
        return self.capacity.survival if self.counts_hits and self.cache_tokens else 0.0

    @property
    def vllm_model(self) -> ListedModel | None:
        """Its base model, if it is vLLM with the Python front end. The Rust one names another owner."""
        first = next(iter(self.models.values()), None) if self.models else None
        return first if first and first.entry.get("owned_by") == "vllm" else None

    def serves(self, model: str) -> bool:
        models = self.models
        if models is None or model in models or not model or base_of_adapter(model, models):
            return True
        if not self.config.accept_unlisted:
            return False
        # An adapter that another endpoint has loaded on first use can be loaded here too.
        listed = self.pool_models.get(model)
        return listed is None or listed.parent in models

    def context_length(self, model: str) -> int | None:
        listed = self.models.get(model) if self.models else None
        return listed.max_tokens if listed else None

    def has_adapter(self, name: str) -> bool:
        listed = self.models.get(name) if self.models else None
        return listed is not None and listed.parent is not None

    def set_peer_load(self, requests: int, prefill_tokens: int) -> None:
        self.peer_in_flight = requests
        self.peer_prefill = prefill_tokens
        self.note_peak()

    def note_peak(self) -> None:
        self._peak = max(self._peak, self.sequences + self.peer_in_flight)

    def record_scrape(self, metrics: EngineMetrics, now: float) -> None:
        last = self._last_metrics
        has_restarted = last is not None and self._restarted(last, metrics)
        self.restarts += has_restarted
        if metrics.asleep or has_restarted:
            self.forget_cache()
        if last and _computed(last, metrics):
            self.health.progressed(now)
        self.metrics = self._last_metrics = metrics
        self.scraped_at = now
        self._record_cache(last, metrics)
        # The gauges lag, so they may still count requests of ours that have just ended.
        ours = max(self._peak, self._earlier_peak)
        self.outside = max(metrics.running + metrics.waiting - ours, 0)
        self._earlier_peak = self._peak
        self._peak = self.sequences + self.peer_in_flight
        self.prefill.pace.age(now)
        self.generation.record_scrape(metrics, self.leases, now)

    def forget_metrics(self) -> None:
        self.metrics = None
        self.outside = 0
        for rank in self.ranks:
            rank.forget_metrics()

    def forget_cache(self) -> None:
        """The engine has lost its cache: it has stopped, restarted or gone to sleep."""
        self.prefixes.clear()
        if self.mirror:
            self.mirror.clear()
        for rank in self.ranks:
            rank.forget_cache()

    def _record_cache(self, last: EngineMetrics | None, metrics: EngineMetrics) -> None:
        self.kv_tokens = metrics.kv_tokens or _ASSUMED_KV_TOKENS
        self.counts_hits = metrics.cache_hits is not None and metrics.cache_queries is not None
        queries = (metrics.cache_queries or 0) - (last.cache_queries or 0) if last else 0
        hits = self._hits(metrics) - self._hits(last) if last else 0
        self.new_queries, self.new_hits = (queries, hits) if queries > 0 and hits >= 0 else (0, 0)
        self.capacity.record_counters(self.new_queries, self.new_hits, self.kv_tokens)
        if self.mirror:
            self.capacity.record_offload(
                self.mirror.offload_tokens / self.kv_tokens, self.mirror.is_offload_full
            )
        self.cache_tokens = self.kv_tokens * self.capacity.factor if metrics.prefix_caching else 0

    def _hits(self, metrics: EngineMetrics) -> float:
        """In a split pool, vLLM also counts what a prefill server sent as a hit outside the GPU."""
        return (metrics.cache_hits or 0) if self.config.split else metrics.all_cache_hits

    def _restarted(self, before: EngineMetrics, after: EngineMetrics) -> bool:
        if before.started_at and after.started_at and abs(after.started_at - before.started_at) > 1:
            return True
        counters = ((before.work, after.work), (before.cache_queries, after.cache_queries))
        if not any(old is not None and new is not None and new < old for old, new in counters):
            return False
        # A restart ends every request. If one has run since before the last scrape, only counters were reset.
        oldest = next(iter(self.leases), None)
        return not (oldest and oldest.started_at < self.scraped_at and after.running)


def _computed(before: EngineMetrics, after: EngineMetrics) -> bool:
    # During a long prefill no token counter moves, but KV use grows with every chunk.
    return (after.work or 0) > (before.work or 0) or (after.kv_use or 0) > (before.kv_use or 0)
