"""Where an endpoint runs, and how close that is to where a request comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from llmproxy.fleet.spec import EndpointSpec

Level = Literal["hostname", "rack", "zone", "region"]
LEVELS: tuple[Level, ...] = ("hostname", "rack", "zone", "region")  # from the tightest to the loosest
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
    """Reads `X-Topology-Key`: a hostname, or `level=value` pairs. Unknown levels are passed over."""
    pairs = (item.rpartition("=") for item in key.split(","))
    values = {
        level.strip().lower() or "hostname": value.strip() for level, _, value in pairs if value.strip()
    }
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
        found: dict[str, str] = {
            level: spec.labels.get(getattr(self, level) or getattr(TopologyExtractor, level), "")
            for level in LEVELS
        }
        found["hostname"] = found["hostname"] or spec.hostname
        return {level: value for level, value in found.items() if value}
