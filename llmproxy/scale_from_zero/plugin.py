"""The `scale-from-zero` plugin: its parameters, and the way in for requests."""

from collections.abc import Sequence
from typing import Annotated

from llmproxy.config.values import Duration, Name, nested_plugin
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scale_from_zero.activators.contract import Activator
from llmproxy.scale_from_zero.policy import Policy
from llmproxy.scale_from_zero.waiting_room import WaitingRoom
from llmproxy.scheduling.request import Request


class ScaleFromZero:
    room: WaitingRoom  # `PoolScaling.switch` sets it before the first request.

    def __init__(
        self,
        *,
        wait: Duration = 300,
        idle: Duration = 900,
        activator: Annotated[Activator | None, nested_plugin("activator")] = None,
        group: Name | None = None,
    ) -> None:
        if group and not activator:
            raise ValueError("a pool in a `group` needs an `activator`, or it could never give up its place")
        self.policy = Policy(wait, idle, activator, group)

    async def candidates(self, request: Request) -> Sequence[Endpoint]:
        return await self.room.candidates(request, self.policy.wait)

    def may_wait_again(self, request: Request) -> bool:
        """A request whose pool crashed or was displaced waits for it as a new one would.

        Waiting cannot help one that needs a stored response from an endpoint that has left the pool.
        """
        owner_is_gone = request.pinned and request.pinned not in request.pool.by_name
        return not owner_is_gone and request.waited < self.policy.wait
