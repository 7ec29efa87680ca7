"""What requests are routed by. A reload makes a new one; a request keeps the one it began with."""

from collections.abc import Mapping
from dataclasses import dataclass

from llmproxy.admission.gate import Gate
from llmproxy.config.schema import Config, Timeouts
from llmproxy.fleet.catalog import Catalog
from llmproxy.fleet.topology import Place
from llmproxy.gateway.headers import NOT_RETURNED
from llmproxy.gateway.retries import RetryBudget
from llmproxy.upstream.connector import Connector


@dataclass(frozen=True, slots=True)
class Destination:
    """The way into one pool."""

    gate: Gate
    connector: Connector
    budget: RetryBudget
    timeouts: Timeouts


class Routing:
    def __init__(self, config: Config, destinations: Mapping[str, Destination]) -> None:
        self.config, self.destinations = config, destinations
        self.catalog = Catalog(config.models, {name: way.gate.pool for name, way in destinations.items()})
        place = Place(**config.topology.model_dump())
        self.place = place if any(place) else None
        self.not_returned = NOT_RETURNED | {config.sessions.header.lower().encode()}
        # Every request reads these, and a config section's attributes are several times slower to read.
        self.session_header, self.names_endpoint = config.sessions.header, config.expose.endpoint_header
        self.traces, self.allows_origins = config.tracing is not None, bool(config.cors.origins)
        self.retry_share = config.retries.budget
