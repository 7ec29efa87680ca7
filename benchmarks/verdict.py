"""What a chaos run saw, and whether that passes."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chats import Chat
from benchmarks.checked_chat import Ending, Outcome

GAUGES = ("llmproxy_in_flight_requests", "llmproxy_queued_requests", "llmproxy_demand_requests")
# This gauge need not be on the page, since it may have no series until a request has been held.
_HELD_GAUGE = "llmproxy_held_requests"
MIN_WHOLE_SHARE = 0.999
_FORBIDDEN = (Ending.FAILED, Ending.WRONG_TEXT, Ending.MALFORMED, Ending.HUNG)
_MAX_GROWTH = 0.1
_SPARE_DESCRIPTORS = 16
_MAX_DETAILS = 100


@dataclass
class Observations:
    endings: Counter[Ending] = field(default_factory=Counter)
    # These are the endings of the streams that can be resumed, unless the client dropped them.
    resumable: Counter[Ending] = field(default_factory=Counter)
    details: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    # These samples are of the router, taken evenly while it is under load.
    memory_mb: list[float] = field(default_factory=list)
    descriptors: list[float] = field(default_factory=list)
    # The gauges are read after the load. A peer has none.
    gauges: dict[str, float] | None = None

    @property
    def whole_share(self) -> float:
        return self.resumable[Ending.WHOLE] / (self.resumable.total() or 1)

    def record(self, chat: Chat, outcome: Outcome) -> None:
        self.endings[outcome.ending] += 1
        if chat.resumable and outcome.ending is not Ending.DROPPED:
            self.resumable[outcome.ending] += 1
        detail = f"{outcome.ending.value}: {outcome.detail}"
        if outcome.detail and (detail in self.details or len(self.details) < _MAX_DETAILS):
            self.details[detail] += 1


def read_gauges(page: str) -> dict[str, float]:
    """Sums magnitudes, so that a series below 0 cannot hide one above."""
    return {
        family.name: sum(abs(sample.value) for sample in family.samples)
        for family in text_string_to_metric_families(page)
        if family.name in (*GAUGES, _HELD_GAUGE)
    }


def early_and_late(samples: list[float]) -> tuple[float, float]:
    """Gives the medians of the second and last quarters. In the first, caches and pools are still filling."""
    quarter = len(samples) // 4
    return median(samples[quarter : 2 * quarter]), median(samples[-quarter:])


def problems(seen: Observations, *, require_resume: bool = False) -> list[str]:
    found = [f"{seen.endings[ending]} {ending.value}" for ending in _FORBIDDEN if seen.endings[ending]]
    if not seen.endings[Ending.WHOLE] or not seen.faults:
        found.append("the run proves nothing without a fault and a whole reply")
    if require_resume and seen.whole_share < MIN_WHOLE_SHARE:
        found.append(f"under {MIN_WHOLE_SHARE:.1%} of the streams that can be resumed arrived whole")
    if seen.gauges is not None:
        found += [f"{name} is missing" for name in GAUGES if name not in seen.gauges]
        found += [f"{name} is {value:g}, not 0" for name, value in seen.gauges.items() if value]
    for name, samples, spare in (
        ("memory (MB)", seen.memory_mb, 0),
        ("descriptors", seen.descriptors, _SPARE_DESCRIPTORS),
    ):
        early, late = early_and_late(samples)
        if late > early * (1 + _MAX_GROWTH) + spare:
            found.append(f"{name} grew from {early:.0f} to {late:.0f}")
    return found
