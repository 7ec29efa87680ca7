"""What is measured of a fleet, simulated or recorded."""

import math
from statistics import fmean
from typing import NamedTuple


class Figures(NamedTuple):
    # These two are in seconds, and None if no request got a first token.
    ttft_mean: float | None
    ttft_p90: float | None
    hit_rate: float | None  # The share of prompt tokens that were cached, if that is known.
    refused: float  # The share of requests that the gateway turned away.
    # The fleet fell so far behind that the simulation was ended. Its real times are longer than these.
    overloaded: bool = False


class Tally:
    def __init__(self) -> None:
        self.refused = 0
        self.overloaded = False
        self._served = self._prompt = self._cached = 0
        self._first_tokens: list[float] = []

    def add(self, first_token: float | None, prompt: int, cached: int | None) -> None:
        self._served += 1
        if first_token is not None:
            self._first_tokens.append(first_token)
        if cached is not None:
            self._prompt += prompt
            self._cached += cached

    def figures(self) -> Figures:
        times = sorted(self._first_tokens)
        return Figures(
            fmean(times) if times else None,
            times[math.ceil(0.9 * len(times)) - 1] if times else None,
            self._cached / self._prompt if self._prompt else None,
            self.refused / (self.refused + self._served),
            self.overloaded,
        )
