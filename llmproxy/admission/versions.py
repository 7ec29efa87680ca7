"""Keeps a session on one version of its adapter, for as long as some endpoint has that version.

The version is stored among the session's bindings, as one that has no pool and so is nobody's home.
"""

from llmproxy.fleet.adapters import version_in
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request
from llmproxy.sessions import Binding

_PREFIX = "\0version of "


def session_version(bindings: list[Binding], request: Request) -> str:
    """It is empty if the session has not used the request's model as an adapter."""
    for binding in bindings:
        if not binding.pool and binding.model == _PREFIX + request.model:
            return binding.target
    return ""


def with_version(bindings: list[Binding], model: str, endpoint: Endpoint) -> list[Binding]:
    """Gives the session's bindings once the endpoint has been picked for the model."""
    version = version_in(endpoint.models, model)
    if not version:
        return bindings
    name = _PREFIX + model
    return [Binding(name, "", version, ""), *(each for each in bindings if each.model != name)]
