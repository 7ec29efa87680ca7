"""Small whole replies from an endpoint: health, models, metrics.

These use the relay's connections rather than httpx, which would spend most of a core on a large fleet.
"""

import asyncio
from typing import NamedTuple

from llmproxy.fleet.spec import EndpointSpec
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.exchange import Exchange
from llmproxy.upstream.failure import Failure

_MAX_PAGE = 16 * 2**20


class Page(NamedTuple):
    status: int  # 0 when there was no whole reply
    body: bytes
    failure: Failure | None
    detail: str

    def __str__(self) -> str:
        return self.detail if self.failure else f"status {self.status}"


class _Collector(Exchange):
    def __init__(self) -> None:
        super().__init__()
        self.body = bytearray()

    def on_head(self) -> None:
        """Only the status matters."""

    def on_body(self, piece: bytes) -> None:
        if not self.ended:
            self.body += piece
            if len(self.body) > _MAX_PAGE:
                self.end(Failure.MALFORMED, "the page is larger than 16 MiB")


async def fetch(
    connector: Connector, spec: EndpointSpec, target: str, timeout: float, method: str = "GET"
) -> Page:
    length = "" if method == "GET" else "Content-Length: 0\r\n"
    head = connector.head(
        spec, method, target, f"Accept-Encoding: identity\r\nUser-Agent: llmproxy\r\n{length}\r\n"
    )
    return await fetch_reply(connector, spec, [head], timeout)


async def fetch_reply(connector: Connector, spec: EndpointSpec, message: list[bytes], timeout: float) -> Page:
    try:
        async with asyncio.timeout(timeout):
            while True:
                reply = _Collector()
                await reply.exchange(connector, spec, message.copy())  # An exchange empties its message.
                if reply.failure is not Failure.STALE:
                    break
    except TimeoutError:
        return Page(0, b"", Failure.TIMEOUT, f"no reply in {timeout:g} s")
    return Page(0 if reply.failure else reply.status, bytes(reply.body), reply.failure, reply.detail)
