"""Puts the data-parallel ranks of servers in their place among a request's candidates."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


def engines_for(request: Request, servers: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """A server stands for itself if it has no ranks, or if it would choose the request's rank on its own."""
    since = request.can_pin_rank_since
    if since is None or not request.pool.has_ranks:
        return servers

    def engines(server: Endpoint) -> Sequence[Endpoint]:
        return server.engines if server.vllm_version >= since else (server,)

    named = request.named_rank
    if named is None:
        return [engine for server in servers for engine in engines(server)]
    # If no server has the rank that the client named, the engine's own error tells it so.
    return [each[named] for each in map(engines, servers) if 0 <= named < len(each)] or servers
