"""Where an endpoint runs, and how close that is to where a request comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from llmproxy.protocol.endpoint_spec import EndpointSpec

Level = Literal["hostname", "rack", "zone", "region"]
# The levels run from the tightest to the loosest.
LEVELS: tuple[Level, ...] = ("hostname", "rack", "zone", "region")
NOT_NEAR = len(LEVELS)


class Place(NamedTuple):
    hostname: str = ""
    rack: str = ""
    zone: str = ""
    region: str = ""

    def distance(self, attributes: Mapping[str, str]) -> int:
        """The index of the tightest level shared with an endpoint, or NOT_NEAR."""
        for index, level in enumerate(LEVELS):
            if self[index] and self[index] == attributes.get(level):
                return index
        return NOT_NEAR


@lru_cache(maxsize=256)
def parse_place(key: str) -> Place | None:
    """Reads `X-Topology-Key`: a hostname, or `level=value` pairs. Unknown levels are ignored."""
    values = {}
    for item in key.split(","):
        level, _, value = item.rpartition("=")
        if value.strip():
            values[level.strip().lower() or "hostname"] = value.strip()
    place = Place(*(values.get(level, "") for level in LEVELS))
    return place if any(place) else None


@dataclass(frozen=True)
class TopologyExtractor:
    """Each parameter names the label to read."""

    hostname: str = "kubernetes.io/hostname"
    rack: str = "topology.kubernetes.io/rack"
    zone: str = "topology.kubernetes.io/zone"
    region: str = "topology.kubernetes.io/region"

    def extract(self, spec: EndpointSpec) -> Mapping[str, str]:
        found: dict[str, str] = {}
        for level in LEVELS:
            # An empty parameter stands for the default label.
            label = getattr(self, level) or getattr(TopologyExtractor, level)
            found[level] = spec.labels.get(label, "")
        found["hostname"] = found["hostname"] or spec.hostname
        return {level: value for level, value in found.items() if value}
