"""Follows where requests begin and end in a client's bytes, and bounds what stands between their bodies.

aiohttp keeps that to itself. It limits each line of a head but not their sum. When a chunk of a body is
malformed, it queues the error as the next request and leaves the body's reader waiting.
"""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

# The limit of a request's head. It also applies to a chunk's size line, and to the trailers.
MAX_HEAD = 128 * 1024
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")


class Framing:
    """The `on_*` members are called by httptools.

    It does not say where in a read a body ends. What follows a body in the same read is therefore not
    counted, so trailers and pipelined heads can reach twice `MAX_HEAD`.
    """

    def __init__(self) -> None:
        self.requests = 0  # How many have come whole.
        self.is_in_head = False
        self.is_broken = False
        self.is_too_large = False
        self.head_size = 0  # The bytes since the last end of a head, of a piece of body or of a request.
        self._headers: dict[bytes, bytes] = {}
        self.on_header = self._headers.__setitem__  # A method of ours would cost twice as much.
        self._parser: HttpRequestParser | None = HttpRequestParser(self)

    def feed(self, data: bytes) -> bytes:
        """Gives the part of `data` that is within the limit."""
        if len(data) + self.head_size < MAX_HEAD:
            self._parse(data)
            return data
        rest = memoryview(data)
        while rest:
            room = MAX_HEAD - self.head_size
            self._parse(rest[:room])
            rest = rest[room:]
            if self.head_size == MAX_HEAD:
                self.is_too_large = self.is_broken = True
                return data[: len(data) - len(rest)]
        return data

    def close(self) -> None:
        self._parser = None  # It refers back to us, and a cycle would wait for the collector.
        self._headers.clear()

    def _parse(self, data: bytes | memoryview) -> None:
        self.head_size += len(data)
        while self._parser:
            try:
                self._parser.feed_data(data)
                break
            except HttpParserUpgrade as offer:
                data = memoryview(data)[offer.args[0] :]
                self._decline_upgrade()
            except HttpParserError:
                self._parser = None
                self.is_broken = True
        if not self.is_in_head:
            self._headers.clear()

    def _decline_upgrade(self) -> None:
        """httptools stops after a head that offers an upgrade. A new parser gets one without the offer."""
        lines = [
            b"%b: %b\r\n" % field for field in self._headers.items() if field[0].lower() in _FRAMING_HEADERS
        ]
        self.requests -= 1  # It was counted as whole, but its body is still to come.
        self._parser = HttpRequestParser(self)
        self._parse(b"POST / HTTP/1.1\r\n%b\r\n" % b"".join(lines))

    def on_message_begin(self) -> None:
        self.is_in_head = True
        self._headers.clear()

    def on_headers_complete(self) -> None:
        self.is_in_head = False
        self.head_size = 0

    def on_body(self, piece: bytes) -> None:
        self.head_size = 0

    def on_message_complete(self) -> None:
        self.requests += 1
        self.head_size = 0
