"""Opens and keeps the connections to one pool's endpoints. Only descriptors limit their number."""

import asyncio
import ssl
from collections import deque
from time import monotonic

from llmproxy.config.tls import client_context_for
from llmproxy.protocol.endpoint_spec import EndpointSpec
from llmproxy.protocol.failure import ConnectError, Failure
from llmproxy.upstream import descriptors
from llmproxy.upstream.connection import Connection
from llmproxy.upstream.descriptors import Use

# vLLM and llama.cpp close an idle connection after 5 s. Using one near that moment is a race.
MAX_IDLE = 4.0


class Connector:
    def __init__(self, *, for_polls: bool = False) -> None:
        self._use = Use.POLL if for_polls else Use.REQUEST
        self._idle_use = Use.IDLE_POLL if for_polls else Use.OPTIONAL
        self.connect_timeout = 3.0
        self.authorization = ""  # the header line with the pool's key, if it has one
        self._authorities = ""
        self._tls: ssl.SSLContext | None = None
        self._idle: dict[str, deque[Connection]] = {}
        self._reaper: asyncio.TimerHandle | None = None

    def configure(self, api_key: str | None, authorities: str, connect_timeout: float) -> None:
        """`authorities` are PEM certificates. Without any, the system's are trusted."""
        self.authorization = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        self.connect_timeout = connect_timeout
        if authorities != self._authorities:
            self._authorities, self._tls = authorities, None

    def head(self, spec: EndpointSpec, method: str, target: str, lines: str) -> bytes:
        """A request's head, without the empty line that ends it."""
        host = spec.host_header
        head = f"{method} {spec.path}{target} HTTP/1.1\r\nHost: {host}\r\n{self.authorization}{lines}"
        return head.encode("utf-8", "surrogateescape")

    def reuse(self, url: str) -> Connection | None:
        idle = self._idle.get(url)
        while idle:
            connection = idle.pop()
            if not connection.transport.is_closing() and monotonic() - connection.idle_since < MAX_IDLE:
                return connection
            connection.close()
        return None

    async def open(self, spec: EndpointSpec) -> Connection:
        if not descriptors.has_room(self._use):
            raise _exhausted()
        try:
            if spec.tls and self._tls is None:
                self._tls = await asyncio.to_thread(client_context_for, self._authorities)
            tls, name = (self._tls, spec.server_name or spec.host) if spec.tls else (None, None)
            async with asyncio.timeout(self.connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection, spec.host, spec.port, ssl=tls, server_hostname=name
                )
        except TimeoutError:
            raise ConnectError(Failure.UNREACHABLE, f"no connection in {self.connect_timeout:g} s") from None
        except ConnectionRefusedError:
            raise ConnectError(Failure.REFUSED, "connection refused") from None
        except OSError as error:
            # A name's look-up, or a try of several addresses, fails without saying that this was why.
            if error.errno in descriptors.OUR_LIMITS or not descriptors.has_room(self._use):
                raise _exhausted() from None
            detail = error.strerror or str(error) or type(error).__name__
            raise ConnectError(Failure.UNREACHABLE, detail) from None
        connection.may_idle = descriptors.allows(self._idle_use, connection.descriptor)
        return connection

    def keep(self, url: str, connection: Connection) -> None:
        if not connection.may_idle:
            connection.close()
            return
        connection.idle_since = monotonic()
        if (idle := self._idle.get(url)) is None:
            idle = self._idle[url] = deque()
        idle.append(connection)
        if self._reaper is None:
            self._reaper = asyncio.get_running_loop().call_later(1, self._reap)

    def drop_idle(self, url: str) -> None:
        for connection in self._idle.pop(url, ()):
            connection.close()

    def close(self) -> None:
        for url in list(self._idle):
            self.drop_idle(url)

    def _reap(self) -> None:
        expired = monotonic() - MAX_IDLE
        for url, idle in list(self._idle.items()):
            while idle and idle[0].idle_since < expired:
                idle.popleft().close()
            if not idle:
                del self._idle[url]
        self._reaper = asyncio.get_running_loop().call_later(1, self._reap) if self._idle else None


def _exhausted() -> ConnectError:
    descriptors.report_shortage("some connections to endpoints cannot be opened")
    return ConnectError(Failure.EXHAUSTED, "too many open files")
