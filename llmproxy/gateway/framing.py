"""Follows where requests begin and end in a client's bytes.

aiohttp keeps that to itself. When a chunk of a body is malformed, it queues the error as the next request
and leaves the body's reader waiting. This second parser builds nothing, so it costs about a microsecond.
"""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser


class Framing:
    """The `on_*` methods are called by httptools."""

    def __init__(self) -> None:
        self.requests = 0  # How many have come whole.
        self.is_broken = False
        self._parser: HttpRequestParser | None = HttpRequestParser(self)

    def feed(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except HttpParserUpgrade:
            self._parser = None  # httptools stops at any offer to upgrade, but we decline them all.
        except HttpParserError:
            self._parser = None
            self.is_broken = True

    def resynchronize(self, requests_served: int) -> None:
        """Called between two requests, which is where a parser that had to stop can start again."""
        if self._parser is None and not self.is_broken:
            self._parser = HttpRequestParser(self)
            self.requests = requests_served

    def close(self) -> None:
        self._parser = None  # It refers back to us, and a cycle would wait for the collector.

    def on_message_complete(self) -> None:
        self.requests += 1
