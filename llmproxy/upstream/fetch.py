"""Small whole replies from an endpoint: health, models, metrics.

These use the relay's connections rather than httpx, which would spend most of a core on a large fleet.
"""

import asyncio
from time import monotonic
from typing import NamedTuple

from yarl import URL

from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import Failure
from llmproxy.upstream import descriptors
from llmproxy.upstream.connector import Connector
from llmproxy.upstream.exchange import Exchange

_MAX_PAGE = 16 * 2**20
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 3


class Page(NamedTuple):
    status: int  # 0 when there was no whole reply
    body: bytes
    failure: Failure | None
    detail: str
    location: str = ""  # Where a redirect leads.

    def __str__(self) -> str:
        return self.detail if self.failure else f"status {self.status}"


class _Collector(Exchange):
    def __init__(self) -> None:
        super().__init__()
        self.body = bytearray()

    def on_head(self) -> None:
        """The head is read at the end."""

    def on_body(self, piece: bytes) -> None:
        if not self.ended:
            self.body += piece
            if len(self.body) > _MAX_PAGE:
                self.end(Failure.MALFORMED, "the page is larger than 16 MiB")


async def fetch(
    connector: Connector, spec: EndpointSpec, target: str, timeout: float, method: str = "GET"
) -> Page:
    """The wait for a turn is not the endpoint's doing, so its time-out starts afterwards."""
    async with descriptors.poll_turn():
        return await _fetch_with_redirects(connector, spec, target, timeout, method)


async def _fetch_with_redirects(
    connector: Connector, spec: EndpointSpec, target: str, timeout: float, method: str
) -> Page:
    """Follows the redirects of a GET, as long as they stay on the endpoint."""
    ends_at = monotonic() + timeout
    page = await _fetch_once(connector, spec, target, timeout, method)
    for _ in range(_MAX_REDIRECTS if method == "GET" else 0):
        if (next_target := _redirect_target(spec, target, page)) is None:
            break
        target = next_target
        page = await _fetch_once(connector, spec, target, max(round(ends_at - monotonic(), 2), 0), method)
    return page


def _redirect_target(spec: EndpointSpec, target: str, page: Page) -> str | None:
    """The scheme is not compared, because a server behind a TLS terminator does not know its own."""
    if page.status not in _REDIRECTS or not page.location:
        return None
    try:
        here = URL(f"{'https' if spec.tls else 'http'}://{spec.host_header}{spec.path}{target}", encoded=True)
        there = here.join(URL(page.location))
        is_same_port = there.port == here.port or (there.is_default_port() and here.is_default_port())
        is_same_server = there.host == here.host and is_same_port
    except ValueError:
        return None
    if is_same_server and there.raw_path.startswith(f"{spec.path}/"):
        return there.raw_path_qs.removeprefix(spec.path)
    return None


async def _fetch_once(
    connector: Connector, spec: EndpointSpec, target: str, timeout: float, method: str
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
    location = dict(reply.headers).get(b"location", b"").decode("latin-1")
    return Page(
        0 if reply.failure else reply.status, bytes(reply.body), reply.failure, reply.detail, location
    )
