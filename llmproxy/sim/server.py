"""Puts the routes on a socket."""

import asyncio
import hmac
import signal
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from llmproxy.config.values import Address
from llmproxy.sim.audio import Audio
from llmproxy.sim.bodies import json_reply
from llmproxy.sim.completions import Completions
from llmproxy.sim.control import Control
from llmproxy.sim.errors import ApiError
from llmproxy.sim.messages import Messages
from llmproxy.sim.model import Model
from llmproxy.sim.pooling import Pooling
from llmproxy.sim.responses import Responses
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokenization import Tokenization

if TYPE_CHECKING:
    from llmproxy.sim.publisher import Publisher

__all__ = ["SimServer", "SimSettings", "serve_until_signal"]

_MAX_BODY = 128 * 2**20


class SimServer:
    def __init__(self, settings: SimSettings | None = None) -> None:
        self.settings = settings or SimSettings()
        self.model = Model(self.settings)
        # With KV events, there is one for each rank once the server has started.
        self.publishers: list[Publisher] = []
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY)
        for api in (Completions, Messages, Responses, Audio, Pooling, Tokenization, Control):
            app.add_routes(api(self.model).routes())
        app.router.add_get("/kv_event_sources", self._event_sources)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=2)

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> str:
        """Gives the base URL. Port 0 takes a free one."""
        await self._runner.setup()
        try:
            if self.model.legs:
                await self.model.legs.start(host)
            if self.settings.kv_events:
                self._start_publishers(host)
            await web.TCPSite(self._runner, host, port, backlog=2048).start()
        except (OSError, ModuleNotFoundError):
            await self.close()
            raise
        return f"http://{Address(host, self._runner.addresses[0][1])}"

    @property
    def transfer_port(self) -> int | None:
        """This is the port of the side channel and of the bootstrap server, once started."""
        return self.model.legs.producer.address.port if self.model.legs else None

    async def close(self) -> None:
        """Ends the replies in progress as vLLM does on SIGTERM, in the way that `on_sigterm` names."""
        self.model.stop()
        if not self._runner.server:
            return
        await self._runner.cleanup()
        if self.model.legs:
            await self.model.legs.close()
        for publisher in self.publishers:
            await publisher.close()

    def _start_publishers(self, host: str) -> None:
        from llmproxy.sim.publisher import Publisher

        for rank in self.model.ranks:
            publisher = Publisher(self.settings, rank.index)
            self.publishers.append(publisher)
            publisher.start(host)
            rank.publish = publisher.publish

    async def _event_sources(self, request: web.Request) -> web.Response:
        return json_reply({str(rank): each.source() for rank, each in enumerate(self.publishers)})

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._authorized(request):
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            return await handler(request)
        except ApiError as error:
            return error.response(request.path)
        except web.HTTPClientError as error:
            return web.json_response({"detail": error.reason}, status=error.status)

    def _authorized(self, request: web.Request) -> bool:
        """Like vLLM, asks for the key under /v1 only, and only as a bearer token."""
        if not self.settings.api_key or not request.path.startswith("/v1"):
            return True
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode(errors="replace"), self.settings.api_key.encode())
        return matches and scheme.lower() == "bearer"


async def serve_until_signal(settings: SimSettings, host: str, port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = SimServer(settings)
    print(f"Simulating {settings.model} at {await server.start(host, port)}", flush=True)
    await stop.wait()
    await server.close()
