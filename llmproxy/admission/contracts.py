"""What a pre-schedule plugin promises, and the default one."""

from collections.abc import Sequence
from typing import Protocol

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request


class PreSchedule(Protocol):
    """A plugin that can bring endpoints back adds `def may_wait_again(request) -> bool`.

    That is asked when all of a request's candidates have gone. If it agrees, `candidates` is called again.
    """

    async def candidates(self, request: Request) -> Sequence[Endpoint]:
        """Gives the endpoints of `request.pool` to choose among. It may wait for some, or start some.

        None at all means 503; `Refused` gives another answer. With `request.dry_run` it does neither
        wait nor start. The core checks the candidates' state and room again before it schedules.
        """
        ...


class Ready:
    async def candidates(self, request: Request) -> Sequence[Endpoint]:
        return request.pool.serving(request.model)
