"""Puts the data-parallel ranks of servers in their place among a request's candidates."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


def engines_for(request: Request, servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """A server stands for itself if it has no ranks, or if it would choose the request's rank on its own."""
    if not (request.pool.has_ranks and request.can_pin_rank):
        return servers
    named = request.named_rank
    if named is None:
        return [engine for server in servers for engine in server.engines]
    # If no server has the rank that the client named, the engine's own error tells it so.
    return [server.engines[named] for server in servers if 0 <= named < len(server.engines)] or servers
