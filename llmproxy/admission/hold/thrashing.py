"""Notices when conversations evict each other, and learns how long they pause between turns.

The evidence is the engines' own: prompts come back that were sent moments ago, and yet do not hit.
That matters only if the engines fall behind. A fleet that keeps up in spite of the misses is left alone.
"""

import math

from llmproxy.fleet.cache_view import History

_HALF_LIFE = 10.0
_LASTING = 3.0  # A few long prompts can look like thrashing for a moment.
# A conversation that comes back later than this was not worth keeping room for.
LONGEST_PAUSE = 45.0
_SHORTEST_WINDOW = 2.0
_LONGEST_WINDOW = 15.0
_PAUSES_IN_WINDOW = 3.0
# These are shares of all prompt tokens.
_LOST = 0.15  # This much should have hit and did not.
_RETURNING = 0.4  # With less coming back, there is too little for holding to save.
_BEHIND = 0.5  # The share of all scrapes that must find requests waiting for the engine.


class ThrashDetector:
    def __init__(self) -> None:
        self.is_thrashing = False
        # Each is a decaying sum over the requests that have arrived.
        self._tokens = self._squares = self._shared = self._returning = self._paused = 0.0
        # These are the same for the engines' counters.
        self._queries = self._hits = self._scrapes = self._queued = 0.0
        self._aged_at = 0.0
        self._losing_since = math.inf

    @property
    def window(self) -> float:
        """For how long after its reply a conversation can be expected back."""
        mean_pause = self._paused / self._returning if self._returning else 0
        return min(max(_PAUSES_IN_WINDOW * mean_pause, _SHORTEST_WINDOW), _LONGEST_WINDOW)

    @property
    def typical_prompt(self) -> float:
        """The size of the prompt that a typical token belongs to, which short requests hardly change."""
        return self._squares / self._tokens if self._tokens else 0.0

    def record_arrival(self, tokens: int, history: History, now: float) -> None:
        self._tokens += tokens
        self._squares += tokens * tokens
        self._shared += history.shared
        pause = now - history.used_at
        if pause <= LONGEST_PAUSE:
            self._returning += history.own
            self._paused += history.own * pause

    def record_queue(self, has_queue: bool) -> None:
        """Takes a scrape of an engine whose cache is crowded."""
        self._scrapes += 1
        self._queued += has_queue

    def record_counters(self, queries: float, hits: float) -> None:
        self._queries += queries
        self._hits += hits

    def revise(self, is_crowded: bool, now: float) -> None:
        """Holding removes the misses that started it, so it goes on while the caches stay crowded."""
        if not (is_crowded and self._tokens and self._returning > _RETURNING * self._tokens):
            self.is_thrashing = False
            self._losing_since = math.inf
        elif self._queries:
            expected = (self._shared + self._returning) / self._tokens
            is_losing = self._hits / self._queries < expected - _LOST
            self._losing_since = min(self._losing_since, now) if is_losing else math.inf
            is_behind = self._queued > _BEHIND * self._scrapes
            self.is_thrashing |= is_behind and now - self._losing_since >= _LASTING

    def age(self, now: float) -> None:
        kept = 0.5 ** ((now - self._aged_at) / _HALF_LIFE)
        self._aged_at = now
        self._tokens *= kept
        self._squares *= kept
        self._shared *= kept
        self._returning *= kept
        self._paused *= kept
        self._queries *= kept
        self._hits *= kept
        self._scrapes *= kept
        self._queued *= kept
