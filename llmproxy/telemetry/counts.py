"""The numbers behind the metrics.

They are plain integers and lists, turned into Prometheus' types only when scraped: the client
library's own counters take a lock and build a label key for every increment.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from llmproxy.telemetry.records import RequestRecord

LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
QUICK_BUCKETS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.1, 0.25, 1)
# Back ends can list new adapters for ever. Past this many, further names share one label.
_MAX_MODELS = 256
_OTHER_MODELS = "(other)"


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # They are not cumulative, and the last is past every bound.
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class ModelCounts:
    """The numbers of one model in one pool."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.first_token = Histogram(LATENCY_BUCKETS)
        self.duration = Histogram(LATENCY_BUCKETS)
        self.queued = Histogram(LATENCY_BUCKETS)
        self.scheduling = Histogram(QUICK_BUCKETS)
        # A request that reached an endpoint is counted there instead, so that its series leave with it.
        self.unrouted: Counter[int] = Counter()  # by status
        self.errors: Counter[str] = Counter()  # by code
        self.retries: Counter[str] = Counter()  # by reason
        self.sessions: Counter[str] = Counter()  # by result
        self.resumes: Counter[str] = Counter()  # by result
        self.fallbacks: Counter[str] = Counter()  # by target
        self.prompt_tokens: Counter[str] = Counter()  # by key name
        self.output_tokens: Counter[str] = Counter()  # by key name
        self.cached_tokens: Counter[str] = Counter()  # by key name
        self.estimated_requests: Counter[str] = Counter()  # by key name
        # These two count only the replies that report their cached tokens, so that they can be compared.
        self.predicted_cached = 0
        self.reported_cached = 0


class Counts:
    def __init__(self) -> None:
        self.models: dict[tuple[str, str], ModelCounts] = {}  # by pool and model
        self.discovery_errors: Counter[str] = Counter()  # by pool
        self.splits: Counter[tuple[str, str]] = Counter()  # by pool and result
        self.plugin_errors: Counter[str] = Counter()  # by type
        self.reloads: Counter[str] = Counter()  # by result
        self.reload_error = ""  # Why the latest reload was rejected, if it was.
        self.loop_lag = Histogram(QUICK_BUCKETS)

    def add(self, record: RequestRecord) -> None:
        counts = self._for_model(record.pool, record.model)
        if record.error:
            counts.errors[record.error] += 1
        if len(record.attempts) > 1:
            counts.retries.update(attempt.failure for attempt in record.attempts[:-1] if attempt.failure)
        if record.resumes or record.fallbacks:
            counts.resumes.update(record.resumes)
            counts.fallbacks.update(record.fallbacks)
        # A request that fell back counts in each of its pools, by its last attempt there.
        results = {each.split.pool: each.split.result for each in record.attempts if each.split}
        for pool, result in results.items():
            self.splits[pool, result] += 1
        counts.queued.observe(record.queued)
        if record.endpoint is None:
            counts.unrouted[record.status] += 1
            return
        record.endpoint.requests[counts.label, record.status] += 1
        counts.sessions[record.session] += 1
        counts.scheduling.observe(record.scheduling)
        counts.duration.observe(record.duration or 0)
        if record.first_token is not None:
            counts.first_token.observe(record.first_token)
        self.add_tokens(record)
        if record.usage and record.usage.cached is not None:
            # A split reply reports the hit of its prefill server.
            prefill = split.prefill if results and (split := record.split) else None
            counts.predicted_cached += (prefill.cached or 0) if prefill else record.predicted_cached
            counts.reported_cached += record.usage.cached

    def add_tokens(self, record: RequestRecord) -> None:
        """A background response is metered long after its request has ended."""
        if metered := record.metered:
            counts = self._for_model(record.pool, record.model)
            counts.prompt_tokens[record.key_name] += metered.prompt
            counts.output_tokens[record.key_name] += metered.output
            counts.cached_tokens[record.key_name] += metered.cached or 0
            counts.estimated_requests[record.key_name] += record.is_estimated

    def _for_model(self, pool: str, model: str) -> ModelCounts:
        if counts := self.models.get((pool, model)):
            return counts
        label = model if len(self.models) < _MAX_MODELS else _OTHER_MODELS
        return self.models.setdefault((pool, label), ModelCounts(label))
