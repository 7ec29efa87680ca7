"""Seeded texts, sizes and arrival times."""

import random
from collections.abc import Iterator

from llmproxy.sim.tokens import TOKEN_BYTES

_WORDS = (
    "the of and to in is that for on with as by from at or an this which server cache token request queue "
    "model answer system report table value result error window market river garden history question because"
)
_PROSE = " ".join(random.Random(0).choices(_WORDS.split(), k=50_000))


class TrafficRandom(random.Random):
    def text(self, tokens: int) -> str:
        """Gives prose that shares no prefix with any other, of up to 30,000 tokens."""
        length = tokens * TOKEN_BYTES
        start = self.randrange(len(_PROSE) // 2)
        return f"{self.getrandbits(48):012x} {_PROSE[start : start + length]}"[:length]

    def size(self, median: int) -> int:
        """Gives a log-normal number of tokens, of at most four times the median."""
        return max(4, round(median * min(4, self.lognormvariate(0, 0.6))))

    def message(self, role: str, median_tokens: int) -> tuple[str, str]:
        return role, self.text(self.size(median_tokens))

    def arrivals(self, rate: float, end: float, start: float = 0) -> Iterator[float]:
        while (start := start + self.expovariate(rate)) < end:
            yield start
