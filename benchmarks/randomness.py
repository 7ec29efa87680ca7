"""Seeded texts, sizes and arrival times."""

import random
from collections.abc import Iterator

from llmproxy.planning.replay.text import made_up_text

_SEEDS = 134_724  # Any other draw would change the sizes and times behind the published figures.


class TrafficRandom(random.Random):
    def text(self, tokens: int) -> str:
        """Gives text that shares no prefix with any other."""
        return made_up_text(f"{self.randrange(_SEEDS)} {self.getrandbits(48)}", tokens)

    def size(self, median: int) -> int:
        """Gives a log-normal number of tokens, of at most four times the median."""
        return max(4, round(median * min(4, self.lognormvariate(0, 0.6))))

    def message(self, role: str, median_tokens: int) -> tuple[str, str]:
        return role, self.text(self.size(median_tokens))

    def arrivals(self, rate: float, end: float, start: float = 0) -> Iterator[float]:
        while (start := start + self.expovariate(rate)) < end:
            yield start
