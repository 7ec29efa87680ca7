"""Serves an aiohttp application on connections that have the same bounds as the gateway's own."""

from contextlib import suppress
from typing import cast

from aiohttp import web

from llmproxy.relay.listener import ClientConnection, Listener


async def listener_for(app: web.Application) -> Listener:
    """`app` must have no clean-up hooks, since nothing runs them."""
    runner = web.AppRunner(app)
    await runner.setup()
    server = runner.server
    assert server is not None

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, request.protocol)
        connection.begin_request()
        response = await server.request_handler(request)
        with suppress(ConnectionError):  # A browser's tab was closed.
            await response.prepare(request)
            await response.write_eof()
        await connection.end_request(bool(response.keep_alive))
        return response

    listener = Listener(handle)
    listener.request_factory = server.request_factory
    listener.may_use_reserve = True  # The operator must get in when clients have taken all that they may.
    return listener
