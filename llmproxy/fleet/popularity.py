"""Counts how often recent requests found their cached prefix to end at the same block.

The turns of one conversation each end at a later block. Only a prefix that many have in common, such
as a system prompt, comes up again and again.
"""

_HALF_LIFE = 30.0
_MAX_BLOCKS = 8192


class Popularity:
    def __init__(self) -> None:
        self.hits: dict[int, int] = {}
        self._halve_at = 0.0

    def count(self, block: int, now: float) -> None:
        if now >= self._halve_at or len(self.hits) >= _MAX_BLOCKS:
            self._decay(now)
        self.hits[block] = self.hits.get(block, 0) + 1

    def _decay(self, now: float) -> None:
        """Halves the counts once for each half-life that has passed, and drops those that reach 0."""
        halvings = 1 + int(max(now - self._halve_at, 0) / _HALF_LIFE)
        self.hits = {block: left for block, hits in self.hits.items() if (left := hits >> halvings)}
        self._halve_at = now + _HALF_LIFE
