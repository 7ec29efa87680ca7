"""The `scale-from-zero` plugin, and the gate that lets a request come back to it."""

from collections.abc import Coroutine, Iterator, Mapping, Sequence
from itertools import product
from typing import Annotated, Any

from prometheus_client import Metric

from llmproxy.admission.activators.contract import Activator
from llmproxy.admission.controller import Controller
from llmproxy.admission.gate import Gate
from llmproxy.admission.policy import Policy
from llmproxy.admission.ticket import Ticket
from llmproxy.admission.waiting_room import WaitingRoom
from llmproxy.config.values import Duration, Name, nested_plugin
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.errors import Refused
from llmproxy.scheduling.request import Request
from llmproxy.telemetry.metrics import family


class ScaleFromZero:
    room: WaitingRoom  # set by whoever runs the pool, before the first request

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


class HoldingGate(Gate):
    """A request whose endpoints stopped after its pre-schedule waits for them as a new one would.

    That is a retry, or one that waited for room when the pool crashed or was displaced.
    """

    def admit(self, ticket: Ticket) -> Coroutine[Any, Any, Lease]:
        """Not a coroutine itself, so that pools without the plugin do not pay for a second one."""
        if isinstance(self.plugin, ScaleFromZero):
            return self._admit_or_hold(ticket)
        return Gate.admit(self, ticket)

    async def _admit_or_hold(self, ticket: Ticket) -> Lease:
        while True:
            try:
                return await super().admit(ticket)
            except Refused as refusal:
                if refusal.code != "no_endpoint" or not self._may_wait_again(ticket):
                    raise
            await self.pre_schedule(ticket)

    def _may_wait_again(self, ticket: Ticket) -> bool:
        request, plugin = ticket.request, self.plugin
        # Nothing was offered if the plugin gave up, or was passed over.
        if not isinstance(plugin, ScaleFromZero) or not ticket.offered:
            return False
        is_orphan = request.pinned and request.pinned not in self.pool.by_name
        return not is_orphan and ticket.record.queued < plugin.policy.wait


def scaling_metrics(controllers: Mapping[str, Controller]) -> Iterator[Metric]:
    phases = (((pool, each.standing.phase), 1) for pool, each in controllers.items())
    yield family("gauge", "pool_phase", "1 for a scale-from-zero pool's current phase.", "pool phase", phases)
    runs = (
        ((pool, *outcome), each.activations[outcome])
        for pool, each in controllers.items()
        for outcome in product(("up", "down"), ("ok", "failed"))
    )
    yield family("counter", "activations", "Runs of the pool's activator.", "pool action result", runs)
