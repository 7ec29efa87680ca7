"""What requests are routed by. A reload makes a new one; a request keeps the one it began with."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmproxy.admission.gate import Gate
from llmproxy.admission.pairing import Pairing
from llmproxy.config.schema import Config
from llmproxy.contract import PoolSettings
from llmproxy.dispatch.retry_budget import RetryBudget
from llmproxy.fleet.catalog import Catalog
from llmproxy.fleet.topology import Place
from llmproxy.upstream.connector import Connector


@dataclass(frozen=True, slots=True)
class Destination:
    """All that it takes to send a request to one pool."""

    gate: Gate
    connector: Connector  # It is the monitor's, for what the dispatcher itself asks the endpoints.
    budget: RetryBudget
    settings: PoolSettings
    pairing: Pairing | None = None  # Only a pool with `split` has one.


class Routing:
    def __init__(self, config: Config, destinations: Mapping[str, Destination]) -> None:
        self.config = config
        self.destinations = destinations
        pools = {name: destination.gate.pool for name, destination in destinations.items()}
        self.catalog = Catalog(config.models, pools)
        place = Place(**config.topology.model_dump())
        self.place = place if any(place) else None
