"""What a chaos run saw, and whether that passes."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.client import Ending, Outcome

GAUGES = ("llmproxy_in_flight_requests", "llmproxy_queued_requests", "llmproxy_demand_requests")
_FORBIDDEN = (Ending.FAILED, Ending.TRUNCATED, Ending.HUNG)
_MAX_GROWTH = 0.1
_SPARE_DESCRIPTORS = 16
_MAX_DETAILS = 100


@dataclass
class Observations:
    endings: Counter[Ending] = field(default_factory=Counter)
    details: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    # The router's, sampled evenly while under load.
    memory_mb: list[float] = field(default_factory=list)
    descriptors: list[float] = field(default_factory=list)
    # After the load. None for a peer, which has no such gauges.
    gauges: dict[str, float] | None = None

    def record(self, outcome: Outcome) -> None:
        self.endings[outcome.ending] += 1
        detail = f"{outcome.ending.value}: {outcome.detail}"
        if outcome.detail and (detail in self.details or len(self.details) < _MAX_DETAILS):
            self.details[detail] += 1


def read_gauges(page: str) -> dict[str, float]:
    """Sums magnitudes, so that a series below 0 cannot hide one above."""
    return {
        family.name: sum(abs(sample.value) for sample in family.samples)
        for family in text_string_to_metric_families(page)
        if family.name in GAUGES
    }


def early_and_late(samples: list[float]) -> tuple[float, float]:
    """The medians of the second and last quarters. In the first, caches and pools are still filling."""
    quarter = len(samples) // 4
    return median(samples[quarter : 2 * quarter]), median(samples[-quarter:])


def problems(seen: Observations) -> list[str]:
    found = [f"{seen.endings[ending]} {ending.value}" for ending in _FORBIDDEN if seen.endings[ending]]
    if not seen.endings[Ending.WHOLE] or not seen.faults:
        found.append("the run proves nothing without a fault and a whole reply")
    if seen.gauges is not None:
        found += [
            f"{name} is {seen.gauges.get(name, 'missing')}, not 0"
            for name in GAUGES
            if seen.gauges.get(name) != 0
        ]
    for name, samples, spare in (
        ("memory (MB)", seen.memory_mb, 0),
        ("descriptors", seen.descriptors, _SPARE_DESCRIPTORS),
    ):
        early, late = early_and_late(samples)
        if late > early * (1 + _MAX_GROWTH) + spare:
            found.append(f"{name} grew from {early:.0f} to {late:.0f}")
    return found
