"""A TCP relay in front of a server, so that a test can break a stream and leave the server running."""

import asyncio
import contextlib


class Relay:
    """`sent` has all the bytes that went to the server. `cuts` counts the connections that were broken."""

    def __init__(self, server, name):
        self._server, self.name = server, name
        self._allowances, self._connections = [], set()
        self.sent, self.cuts = bytearray(), 0

    def cut_after(self, *events):
        """Breaks the next stream after that many events, the one after it by the second number, and so on."""
        self._allowances[:] = events

    async def start(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        self.entry = {"url": self.url, "name": self.name}
        return self

    async def close(self):
        self._listener.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _connect(self, from_client, to_client):
        self._connections.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server.port)
            requests = asyncio.create_task(self._pass_requests(from_client, to_server))
            try:
                await self._pass_replies(from_server, to_client)
            finally:
                requests.cancel()
                to_server.close()

    async def _pass_requests(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                self.sent += data
                writer.write(data)

    async def _pass_replies(self, reader, writer):
        """HTTP's own lines end in CRLF, so a bare LF on a line by itself is the end of an event."""
        left, pending = None, b""
        while data := await reader.read(65536):
            for line in data.splitlines(keepends=True):
                writer.write(line)
                pending += line
                if not pending.endswith(b"\n"):
                    continue
                whole, pending = pending, b""
                if whole.startswith(b"HTTP/1.1 "):
                    left = None
                elif whole.lower().startswith(b"content-type: text/event-stream") and self._allowances:
                    left = self._allowances.pop(0)
                elif whole == b"\n" and left:
                    left -= 1
                if left == 0 and whole in (b"\n", b"\r\n"):
                    self.cuts += 1
                    return
