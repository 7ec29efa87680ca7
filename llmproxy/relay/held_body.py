"""The base of the sinks that may change a response's ending before its client sees it."""

from llmproxy.protocol.replies.stream import MAX_EVENT
from llmproxy.relay.headers import DIGESTS
from llmproxy.relay.sink import Feed, Head, Sink


class HeldBody:
    """Keeps back a successful JSON reply, unless it is too large. A subclass deals with events."""

    def __init__(self, sink: Sink) -> None:
        self.body = bytearray()
        self._sink = sink
        self._head: Head | None = None  # It is held with the body, whose length will change.

    def attach(self, feed: Feed | None) -> None:
        self._sink.attach(feed)

    def accepts_encoding(self, coding: str) -> bool:
        return False

    def write_head(self, head: Head) -> None:
        self.body.clear()
        self._head = head if head.status == 200 and head.is_json and not head.is_opaque else None
        if not self._head:
            self._sink.write_head(head)

    def write_body(self, piece: bytes) -> None:
        if not self._head:
            self._sink.write_body(piece)
            return
        self.body += piece
        if len(self.body) > MAX_EVENT:
            head, self._head = self._head, None
            self._sink.write_head(head)
            self._sink.write_body(bytes(self.body))
            self.body.clear()

    def _release_body(self, head: Head, body: bytes) -> None:
        headers = head.headers if body == self.body else [h for h in head.headers if h[0] not in DIGESTS]
        self._sink.write_head(head._replace(length=len(body), headers=headers))
        self._sink.write_body(body)
