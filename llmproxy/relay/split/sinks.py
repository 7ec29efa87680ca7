"""Where the legs write: the prefill to a reply that no client sees, and the decode through a guard."""

import asyncio
import math
from collections.abc import Callable, Sequence
from time import monotonic

from llmproxy.protocol.replies.facts import Event
from llmproxy.relay.sink import Feed, Head, Sink

_MAX_REPLY = 8 * 2**20  # The ids of a million tokens' blocks take a twentieth of this.


class PrefillReply:
    """Keeps a whole reply, and drops the events of a stream."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.began_at = 0.0
        self._feed: Feed | None = None

    def attach(self, feed: Feed | None) -> None:
        self._feed = feed

    def accepts_encoding(self, coding: str) -> bool:
        return False

    def write_head(self, head: Head) -> None:
        self.began_at = monotonic()

    def write_body(self, piece: bytes) -> None:
        self.body += piece
        if len(self.body) > _MAX_REPLY and self._feed:
            self._feed.reject()

    def write_events(self, events: Sequence[Event]) -> None:
        """The decode server generates every token again."""

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return None


class DecodeGuard:
    """Passes a decode leg's reply on, and can call the leg off while nothing has come of it.

    A decode server that reads blocks after their lease gets another prompt's, and answers nonsense with a
    200. So a leg is not sent after `expires_at`. Once its engine has the request, that renews the lease. A
    stream shows this by its head, and is called off if that is late.
    """

    def __init__(self, client: Sink, is_stream: bool, expires_at: float = math.inf) -> None:
        self.is_called_off = False
        self._client = client
        self._is_stream = is_stream
        self._expires_at = expires_at
        self._feed: Feed | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_answered = False  # A whole reply has begun, or the attempt has ended.

    def call_off(self) -> None:
        """The attempt ends as rejected. If it is still connecting, it does so before it sends anything."""
        if not self._is_answered:
            self.is_called_off = True
            if self._feed:
                self._feed.reject()

    def attach(self, feed: Feed | None) -> None:
        self._feed = feed
        self._client.attach(feed)
        if feed is None:
            self._is_answered = True
            self._stop_timer()
        elif self.is_called_off or (time_left := self._expires_at - monotonic()) <= 0:
            self.call_off()
        elif self._is_stream and time_left < math.inf:
            self._timer = asyncio.get_running_loop().call_later(time_left, self.call_off)

    def accepts_encoding(self, coding: str) -> bool:
        return self._client.accepts_encoding(coding)

    def write_head(self, head: Head) -> None:
        self._is_answered = not head.is_event_stream
        self._stop_timer()
        self._client.write_head(head)

    def write_body(self, piece: bytes) -> None:
        self._client.write_body(piece)

    def write_events(self, events: Sequence[Event]) -> None:
        self._client.write_events(events)

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return self._client.chunk_writer()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
