"""One back end: what discovery, the monitor and our own requests have told us about it."""

from collections import defaultdict
from collections.abc import Mapping

from llmproxy.config.schema import PoolConfig
from llmproxy.fleet.health import Health, State
from llmproxy.fleet.prefill import Pace, Prefill, PrefillQueue
from llmproxy.fleet.prefix_index import PrefixIndex
from llmproxy.fleet.spec import EndpointSpec
from llmproxy.protocol.engine_metrics import EngineMetrics
from llmproxy.protocol.model_list import ListedModel

# For an engine that does not report its KV size.
_ASSUMED_KV_TOKENS = 256_000


class Endpoint:
    """Public for plugins to read: name, url, labels, attributes, metrics, in_flight, load, saturated."""

    def __init__(self, spec: EndpointSpec, config: PoolConfig, peers: Pace) -> None:
        self.spec, self.name, self.url = spec, spec.name, spec.url
        self.config = config
        self.attributes: Mapping[str, str] = {}
        self.health = Health(config.ejection)
        # States imposed from outside, by who imposed them. They win over health.
        self.holds: dict[str, State] = {}
        self.state = State.STARTING  # kept by Pool.refresh
        # None when the list cannot be read: the endpoint is then taken to serve any model.
        self.models: Mapping[str, ListedModel] | None = {}
        self.metrics: EngineMetrics | None = None  # None unless fresh
        self.prefixes = PrefixIndex()
        self.prefill = PrefillQueue(peers)
        self.in_flight = 0
        self.leases: dict[Prefill, int] = {}  # oldest first, each with its whole prompt's tokens
        self.peer_in_flight = self.peer_prefill = 0  # other replicas' requests and uncached tokens
        self.outside = 0  # requests that the engine reports and no replica sent
        self.peak_in_flight = 0  # of all replicas, since the last scrape
        self.kv_tokens = self.cache_tokens = _ASSUMED_KV_TOKENS
        # Counters live here so that their series go when the endpoint does.
        self.requests = defaultdict[tuple[str, int], int](int)  # by model and status
        self.ejections = self.scrape_errors = 0
        self._earlier_peak = 0
        self._last_metrics: EngineMetrics | None = None

    def __repr__(self) -> str:
        return f"<Endpoint {self.name} {self.state}>"

    @property
    def labels(self) -> Mapping[str, str]:
        return self.spec.labels

    @property
    def load(self) -> int:
        """Requests on the engine, ours and others'."""
        return self.in_flight + self.peer_in_flight + self.outside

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

    def serves(self, model: str) -> bool:
        return self.models is None or model in self.models or not model

    def set_peer_load(self, requests: int, prefill_tokens: int) -> None:
        self.peer_in_flight, self.peer_prefill = requests, prefill_tokens
        self.note_peak()

    def note_peak(self) -> None:
        if self.in_flight + self.peer_in_flight > self.peak_in_flight:
            self.peak_in_flight = self.in_flight + self.peer_in_flight

    def record_scrape(self, metrics: EngineMetrics, now: float) -> None:
        last, self._last_metrics, self.metrics = self._last_metrics, metrics, metrics
        if metrics.asleep or (last and _restarted(last, metrics)):
            self.prefixes.clear()
        if last and _computed(last, metrics):
            self.health.progressed(now)
        self.kv_tokens = metrics.kv_tokens or _ASSUMED_KV_TOKENS
        self.cache_tokens = self.kv_tokens if metrics.prefix_caching else 0
        # The gauges lag, so they may still count requests of ours that have just ended.
        ours = max(self.peak_in_flight, self._earlier_peak)
        self.outside = max(metrics.running + metrics.waiting - ours, 0)
        self._earlier_peak, self.peak_in_flight = self.peak_in_flight, self.in_flight + self.peer_in_flight
        self.prefill.pace.age(now)

    def forget_metrics(self) -> None:
        self.metrics, self.outside = None, 0


def _restarted(before: EngineMetrics, after: EngineMetrics) -> bool:
    if before.started_at and after.started_at and abs(after.started_at - before.started_at) > 1:
        return True
    counters = ((before.work, after.work), (before.cache_queries, after.cache_queries))
    return any(old is not None and new is not None and new < old for old, new in counters)


def _computed(before: EngineMetrics, after: EngineMetrics) -> bool:
    # During a long prefill no token counter moves, but KV use grows with every chunk.
    return (after.work or 0) > (before.work or 0) or (after.kv_use or 0) > (before.kv_use or 0)
