"""Where a gateway's bytes are moved: in its own process, or in workers."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Protocol

from prometheus_client import Metric

from llmproxy.app.certificate import Certificate
from llmproxy.app.plan import Plan
from llmproxy.app.port import BACKLOG, bind
from llmproxy.clock import RunningClock
from llmproxy.config.values import Address
from llmproxy.dispatch.calls import Calls
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.relay.server import Relay


class Relays(Protocol):
    """A gateway's port, with the relays that serve it."""

    @property
    def pids(self) -> Sequence[int]:
        """Those of the processes other than the dispatcher's."""

    async def listen(self, plan: Plan) -> Address:
        """Gives the port that was really bound, which differs if the config says 0. Raises CommandError."""

    async def start(self) -> None:
        """Call it once the dispatcher has its first config."""

    def switch(self, plan: Plan) -> None: ...

    def stop_listening(self) -> None:
        """Takes no more connections. Those that are open go on."""

    async def drain(self, grace: bool) -> None:
        """Returns when all requests have ended."""

    async def close(self) -> None:
        """Whatever still runs ends with an error that its client can see."""

    def metrics(self) -> Iterator[Metric]: ...


class LocalRelay:
    """The one relay of a gateway without workers. It calls the dispatcher directly."""

    pids = ()

    def __init__(self, dispatcher: Dispatcher, clock: RunningClock) -> None:
        self.relay = Relay(clock)
        self._dispatcher = dispatcher
        self._certificate = Certificate()
        self._servers: list[asyncio.Server] = []

    async def listen(self, plan: Plan) -> Address:
        address, loop = plan.config.listen, asyncio.get_running_loop()
        if plan.tls:
            self._certificate.use(plan.tls)
        sockets = bind(address, plan.config.reuse_port)
        self._servers = [
            await loop.create_server(
                self.relay.listener,
                sock=each,
                backlog=BACKLOG,
                start_serving=False,
                **self._certificate.listener_options,
            )
            for each in sockets
        ]
        return Address(address.host, sockets[0].getsockname()[1])

    async def start(self) -> None:
        self.relay.resources.dispatcher = Calls(self._dispatcher, self.relay)
        for server in self._servers:
            await server.start_serving()

    def switch(self, plan: Plan) -> None:
        if plan.tls and self._certificate.context:
            self._certificate.use(plan.tls)

    def stop_listening(self) -> None:
        for server in self._servers:
            server.close()

    async def drain(self, grace: bool) -> None:
        await self.relay.drain(grace)

    async def close(self) -> None:
        self.stop_listening()
        await self.relay.close()

    def metrics(self) -> Iterator[Metric]:
        return iter(())
