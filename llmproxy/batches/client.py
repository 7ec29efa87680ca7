"""Sends a job's lines through a relay of the dispatcher's own, over connections that are only in memory.

So a line is authenticated, queued, retried, charged and recorded by the same code as any other request.
"""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import httptools

from llmproxy.clock import RunningClock
from llmproxy.contract import Arrival, Order, Refuse, Report, Result, Send, ToDispatcher
from llmproxy.dispatch.calls import Calls
from llmproxy.dispatch.dispatcher import Dispatcher
from llmproxy.fleet.health import State
from llmproxy.protocol.errors import Refused, error_body
from llmproxy.relay.server import Relay

_MAX_REPLY = 64 * 2**20


class Reply(NamedTuple):
    status: int
    body: bytes
    code: str = ""  # That of the gateway's own error.
    met_ready_server: bool = False  # With none ready, the dispatcher tries those that it takes to be down.


class _Connection(asyncio.Transport):
    """The transport of one request. It parses what the relay writes to it."""

    def __init__(self, protocol: asyncio.Protocol) -> None:
        super().__init__({"peername": ("batch", 0)})
        self.reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._protocol = protocol
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(cast(Any, self))
        self._body = bytearray()

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if self._parser:
            self._parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > _MAX_REPLY:
            self._end(error_reply(Refused(413, "reply_too_large", f"The reply is over {_MAX_REPLY} bytes.")))

    def on_message_complete(self) -> None:
        if self._parser:
            self._end(Reply(self._parser.get_status_code(), bytes(self._body)))

    def close(self) -> None:
        if self._parser:
            self._parser = None
            self._end(error_reply(Refused(502, "upstream_cut", "The back end did not finish its reply.")))
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)

    def abort(self) -> None:
        self.close()

    def is_closing(self) -> bool:
        return self._parser is None

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        """The whole request is given at once, so there is nothing to pause."""

    def resume_reading(self) -> None:
        pass

    def _end(self, reply: Reply) -> None:
        self._body.clear()
        if not self.reply.done():
            self.reply.set_result(reply)


class _BackgroundCalls:
    """The dispatcher's end of the contract, which takes every request as background work."""

    def __init__(self, calls: Calls) -> None:
        self.on_decision: dict[str, Callable[[Order], None]] = {}  # by the request's id
        self._callbacks: dict[int, Callable[[Order], None]] = {}  # by its number, once it is open
        self._calls = calls

    async def open(self, arrival: Arrival) -> Order:
        arrival.facts.is_flex = True
        if callback := self.on_decision.get(arrival.line.id):
            self._callbacks[arrival.number] = callback
        return self._tell(arrival.number, await self._calls.open(arrival))

    async def next(self, number: int, report: Report) -> Order:
        return self._tell(number, await self._calls.next(number, report))

    def close(self, number: int, report: Report | None, result: Result) -> None:
        self._callbacks.pop(number, None)
        self._calls.close(number, report, result)

    def _tell(self, number: int, order: Order) -> Order:
        if callback := self._callbacks.get(number):
            callback(order)
        return order

    def __getattr__(self, name: str) -> object:
        return getattr(self._calls, name)


class Client:
    def __init__(self, dispatcher: Dispatcher, clock: RunningClock) -> None:
        self._dispatcher = dispatcher
        self._relay = Relay(clock)
        self.resources = self._relay.resources
        self._calls = Calls(dispatcher, self._relay)
        self._background = _BackgroundCalls(self._calls)
        self.resources.dispatcher = cast(ToDispatcher, self._background)

    @property
    def knows_all_models(self) -> bool:
        """It does not while a pool is down whose servers have never listed theirs."""
        pools = [each.gate.pool for each in self._dispatcher.resolver.routing.destinations.values()]
        return all(pool.models or pool.phase or pool.config.external or pool.serving("") for pool in pools)

    async def post(
        self, path: str, secret: str, request_id: str, body: bytearray, on_admission: Callable[[], None]
    ) -> Reply:
        """Calls `on_admission` whenever the request is sent to an endpoint.

        It empties `body`, so that only the relay's copy is held while the request runs.
        """
        code, was_ready = "", False

        def decided(order: Order) -> None:
            nonlocal code, was_ready
            if isinstance(order, Send):
                was_ready |= self._is_ready(order)
                on_admission()
            elif isinstance(order, Refuse):
                code = order.code

        head = (
            f"POST {path} HTTP/1.1\r\nHost: llmproxy\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\nX-Request-Id: {request_id}\r\nUser-Agent: llmproxy-batch\r\n"
        )
        if secret:
            head += f"Authorization: Bearer {secret}\r\n"
        if path == "/v1/messages":
            head += "anthropic-version: 2023-06-01\r\n"
        protocol = self._relay.listener()
        connection = _Connection(protocol)
        self._background.on_decision[request_id] = decided
        try:
            protocol.connection_made(connection)
            protocol.data_received(b"".join((head.encode(), b"\r\n", body)))
            body.clear()
            reply = await connection.reply
            return reply._replace(code=code or reply.code, met_ready_server=was_ready)
        finally:
            del self._background.on_decision[request_id]
            connection.close()

    def _is_ready(self, send: Send) -> bool:
        destination = self._dispatcher.resolver.routing.destinations.get(send.pool)
        endpoint = destination.gate.pool.by_name.get(send.target.spec.name) if destination else None
        return endpoint is not None and endpoint.state is State.READY

    async def close(self) -> None:
        await self._relay.close()
        self._calls.disconnect()


def error_reply(error: Refused) -> Reply:
    return Reply(error.status, error_body(error), error.code)
