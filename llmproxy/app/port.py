"""Where a proxy's connections come from."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from typing import Protocol

from llmproxy.config.schema import Config
from llmproxy.config.values import Address
from llmproxy.errors import cannot_listen

log = logging.getLogger(__name__)

BACKLOG = 4096

ProtocolFactory = Callable[[], asyncio.Protocol]


class Port(Protocol):
    async def open(self, config: Config, factory: ProtocolFactory, tls: ssl.SSLContext | None) -> Address:
        """Gives the port that was really bound, which differs if the config says 0. Raises CommandError."""

    async def start_serving(self, url: str) -> None: ...

    def close(self) -> None:
        """Takes no more connections. Those that are open go on."""


class OwnPort:
    """A proxy without workers listens by itself."""

    _server: asyncio.Server

    async def open(self, config: Config, factory: ProtocolFactory, tls: ssl.SSLContext | None) -> Address:
        address = config.listen
        try:
            self._server = await asyncio.get_running_loop().create_server(
                factory,
                address.host,
                address.port,
                ssl=tls,
                backlog=BACKLOG,
                reuse_port=config.reuse_port,
                start_serving=False,
            )
        except OSError as error:
            raise cannot_listen(address, error, "--host or --port") from None
        return Address(address.host, self._server.sockets[0].getsockname()[1])

    async def start_serving(self, url: str) -> None:
        await self._server.start_serving()
        log.info("Listening on %s", url)

    def close(self) -> None:
        self._server.close()
