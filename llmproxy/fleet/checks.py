"""The checks that requests may ask of a pool's monitor, when its regular polls would come too late."""

from llmproxy.fleet.endpoint import Endpoint


class Checks:
    """Ways to have endpoints polled at once. Here they do nothing, as suits a pool that is not polled.

    Callers share the checks, and each wait has a short limit. What a check finds is written into the fleet.
    """

    def doubt(self, endpoint: Endpoint) -> None:
        """Has the endpoint and its engine probed soon. A single failure then ejects it."""

    async def probe(self, endpoint: Endpoint, with_engine: bool = False) -> bool:
        """Gives whether a new probe ended in time, with whatever result."""
        return True

    async def list_models(self) -> None:
        """Reads the ready endpoints' lists of models anew."""
