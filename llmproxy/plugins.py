"""The public Python interface: all that a plugin from another package may import."""

from llmproxy.admission.contracts import PreSchedule
from llmproxy.config.schema import Criticality
from llmproxy.config.values import Duration
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Extractor, Pool
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.contracts import Filter, Scorer, scores_from_costs
from llmproxy.scheduling.request import Request

__all__ = [
    "Criticality",
    "Duration",
    "Endpoint",
    "EndpointSpec",
    "Extractor",
    "Filter",
    "Pool",
    "PreSchedule",
    "Refused",
    "Request",
    "Scorer",
    "scores_from_costs",
]
