"""Learns how much an endpoint's prefix cache really holds, from the engine's counters of hits and queries.

The size on the metrics page is the GPU's alone. With offloading, the cache is several times that.
KV events show that size directly, where they are followed.
"""

_LEAST_FACTOR = 0.5
_GREATEST_FACTOR = 16.0
_GROWTH = 1.25
_SHRINKAGE = 1.1
# Predictions rest on estimated token counts, so a share of the queries below this is noise.
_NOISE = 0.1
# A verdict waits for queries worth this share of the cache. Each then keeps half of the evidence.
_EVIDENCE = 0.5


class CacheCapacity:
    def __init__(self) -> None:
        self.factor = 1.0  # The real size, as a multiple of the reported one.
        # The chance that the engine has what we took to be evicted. It starts above 0, because only a
        # request that goes back to such a prompt can show it.
        self.survival = 0.5
        self._sent = self._predicted = self._evicted = 0.0
        self._queries = self._hits = 0.0
        self._new_queries = 0.0
        self._has_seen_end = False

    @property
    def is_lower_bound(self) -> bool:
        """Whether the cache has proved larger than reported, and its end has not been found yet."""
        return self.factor > 1 and self.survival > 0.5 and not self._has_seen_end

    def record_prompt(self, tokens: float, predicted: float, evicted: float) -> None:
        """`evicted` are the tokens beyond the predicted ones that the endpoint was sent earlier."""
        self._sent += tokens
        self._predicted += predicted
        self._evicted += evicted

    def record_counters(self, queries: float, hits: float, reported_size: int) -> None:
        """Takes the growth of the engine's counters since the last scrape."""
        self._queries += queries
        self._hits += hits
        self._new_queries += queries
        if self._new_queries >= _EVIDENCE * reported_size:
            if self._sent:
                self._revise()
            self._new_queries = 0.0
            self._sent /= 2
            self._predicted /= 2
            self._evicted /= 2
            self._queries /= 2
            self._hits /= 2

    def record_offload(self, factor: float, is_full: bool) -> None:
        """Takes what KV events show an offload tier to hold. It has copies of the GPU's blocks too."""
        if factor > 1:
            self.factor = max(self.factor, factor)
            self._has_seen_end = is_full

    def _revise(self) -> None:
        predicted, evicted = self._predicted / self._sent, self._evicted / self._sent
        observed = self._hits / self._queries
        if evicted > _NOISE:
            survived = min(max((observed - predicted) / evicted, 0), 1)
            self.survival = (self.survival + survived) / 2
            if survived > 0.5:
                self.factor = min(self.factor * _GROWTH, max(self.factor, _GREATEST_FACTOR))
                return
        # Other clients' misses lower the rate of hits, but never their number.
        if max(observed, self._hits / self._sent) < predicted - 2 * _NOISE:
            self.factor = max(self.factor / _SHRINKAGE, _LEAST_FACTOR)
        elif self.factor < 1 and observed > predicted - _NOISE / 2:
            self.factor = min(self.factor * 1.02, 1)
