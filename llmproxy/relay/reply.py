"""All that goes to one request's client. It outlives attempts, and knows nothing of endpoints.

What an attempt writes is held until something comes that the client must not get twice. Until then the
handler may discard it and make another attempt.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from time import monotonic

from llmproxy.protocol.error_words import error_words
from llmproxy.protocol.errors import Refused, error_event
from llmproxy.protocol.heartbeats import KEEPALIVE, heartbeat_for
from llmproxy.protocol.replies.facts import Event, Kind
from llmproxy.protocol.replies.stream import MAX_EVENT
from llmproxy.protocol.routes import Route
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.headers import DIGESTS, NOT_RETURNED, accepts_encoding, date_line, end_to_end
from llmproxy.relay.sink import Feed, Head
from llmproxy.relay.watchdog import TICK, Watchdog

# A body of JSON is of no use until it is whole, so it is held up to this size.
MAX_HELD_BODY = 2**20

_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))
_OWN_HEAD = Head(200, _STREAM_HEADERS, None, True, False, False, False)


class Phase(Enum):
    HELD = auto()  # The client has nothing yet.
    KEPT_ALIVE = auto()  # It has a stream's head and heartbeats, which any attempt's events can follow.
    DELIVERING = auto()  # It has content, so the request cannot start over.
    ENDED = auto()


class ClientReply:
    def __init__(self, client: Downstream, route: Route, watchdog: Watchdog) -> None:
        self.phase = Phase.HELD
        self.attempt_headers = ""  # Our header lines about the current attempt.
        self.content_headers = ""  # Those that are true only once it delivers content.
        self.on_delivery: Callable[[], None] | None = None  # Called just before the first content goes.
        self.error_message = ""  # These are the words of the error that the client got.
        self.heartbeat_interval = 0.0
        self.check_at = 0.0
        self._client = client
        self._route = route
        self.not_returned = NOT_RETURNED
        self._watchdog = watchdog
        self._feed: Feed | None = None
        self._head: Head | None = None
        self._held = bytearray()
        self._holds_only_keep_alives = True
        self._takes_events = False  # What has been sent is a readable stream that ends between two events.
        self._wrote_at = 0.0

    @property
    def can_start_over(self) -> bool:
        return self.phase is Phase.HELD or self.phase is Phase.KEPT_ALIVE

    def start_heartbeats(self) -> None:
        """From now on a silent stream gets heartbeats, so that its client and load balancers keep waiting."""
        if not self._wrote_at:
            self._wrote_at = monotonic()
            self.check_at = self._wrote_at + self.heartbeat_interval - TICK
            self._watchdog.watched.add(self)

    def discard(self) -> None:
        """Forgets what the last attempt wrote and the client has not had."""
        self._head = None
        self._held.clear()
        self._holds_only_keep_alives = True

    def finish(self) -> None:
        """Passes on the rest of the last attempt's reply, which is whole."""
        if self._fits_what_was_sent():
            head = self._head
            if head and head.status >= 400 and not head.is_opaque:
                self.error_message = error_words(bytes(self._held))
            self._deliver()
            self._client.finish()
            self.close()
        else:
            self.fail(self._held_error())

    def fail(self, error: Refused) -> None:
        """Ends with an error that no client can take for a whole reply."""
        self.error_message = error.message
        if self.phase is Phase.HELD:
            self._client.refuse(error)
        elif self.phase is not Phase.ENDED:
            if self._takes_events:
                self._client.send_piece(error_event(error, self._route.api))
            self._client.cut()
        self.close()

    def close(self) -> None:
        self.phase = Phase.ENDED
        self.on_delivery = None
        self._watchdog.watched.discard(self)

    # The sink's side.

    def attach(self, feed: Feed | None) -> None:
        self._feed = self._client.connection.source = feed
        if feed and not self._client.connection.writable.is_set():
            feed.pause()

    def accepts_encoding(self, coding: str) -> bool:
        # A response's id must be read as it passes, and our own head has promised plain events.
        if self._route.creates_response or self.phase is not Phase.HELD:
            return False
        return accepts_encoding(self._client.headers.get("Accept-Encoding", ""), coding)

    def write_head(self, head: Head) -> None:
        self._head = head
        if head.is_event_stream:
            self.start_heartbeats()

    def write_body(self, piece: bytes) -> None:
        head = self._head
        assert head is not None
        if not self._fits_what_was_sent():
            self._held += piece[: MAX_HELD_BODY - len(self._held)]
            return
        self._held += piece
        may_be_retried = head.is_json or head.status >= 300
        if not (may_be_retried and self.can_start_over and len(self._held) <= MAX_HELD_BODY):
            self._deliver()
            self._takes_events = False

    def write_events(self, events: Sequence[Event]) -> None:
        deliverable = 0
        for kind, raw, _ in events:
            is_next = deliverable == len(self._held)
            self._held += raw
            if kind is Kind.CONTENT or (kind is Kind.KEEP_ALIVE and is_next and not self.can_start_over):
                deliverable = len(self._held)
            elif kind is not Kind.KEEP_ALIVE:
                self._holds_only_keep_alives = False
        if len(self._held) > MAX_EVENT:
            self._deliver()
        elif deliverable:
            self._deliver(deliverable)
        elif self._holds_only_keep_alives:
            self.check_at = 0.0  # They pass at the next tick, unless the attempt has failed by then.

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return None if self._held or self.can_start_over else self._client.chunk_writer

    # The watchdog's side.

    def check_time(self, now: float) -> None:
        if self._feed and self.phase is Phase.DELIVERING and not self._held:
            self._wrote_at = max(self._wrote_at, self._feed.heard_at)
        interval = self.heartbeat_interval - TICK
        if self._takes_events or (self.phase is Phase.HELD and self._will_be_events()):
            heartbeat = heartbeat_for(self._route.api, self._client.headers)
            if self._held and self._holds_only_keep_alives and self._head and self._head.is_event_stream:
                # The endpoint's own may be comments, which Codex does not count.
                self._keep_alive(bytes(self._held) + (heartbeat if heartbeat is KEEPALIVE else b""), now)
                self._held.clear()
            elif now >= self._wrote_at + interval:
                self._keep_alive(heartbeat, now)
        self.check_at = self._wrote_at + interval

    def postpone(self, seconds: float, now: float) -> None:
        """A load balancer's clock ran on, so heartbeats stay due."""

    def _will_be_events(self) -> bool:
        """llama.cpp sends no head before its first token, so a text route's head is taken for granted."""
        head = self._head
        return head.is_event_stream and not head.is_opaque if head else self._route.generates

    def _keep_alive(self, heartbeat: bytes, now: float) -> None:
        self._wrote_at = now
        if self.phase is Phase.HELD:
            self.phase = Phase.KEPT_ALIVE
            self._begin(self._head or _OWN_HEAD, heartbeat)
        elif self._client.connection.writable.is_set():
            self._client.send_piece(heartbeat)

    def _deliver(self, size: int | None = None) -> None:
        data = bytes(self._held[:size])
        del self._held[:size]
        self._holds_only_keep_alives = not self._held
        before, self.phase = self.phase, Phase.DELIVERING
        if before is not Phase.DELIVERING and self.on_delivery:
            self.on_delivery()
        if before is Phase.HELD:
            assert self._head is not None
            self.attempt_headers += self.content_headers
            self._begin(self._head, data)
        else:
            self._client.send_piece(data)

    def _begin(self, head: Head, first: bytes) -> None:
        dropped, length = self.not_returned, head.length
        if head.was_decoded or head.is_event_stream:
            dropped, length = dropped | DIGESTS, None
        if head.was_decoded:
            dropped |= {b"content-encoding"}
        lines = end_to_end(head.headers, dropped)
        if head.is_event_stream:
            lines += b"X-Accel-Buffering: no\r\n"
        if b"date" not in dict(head.headers):
            lines += date_line()  # RFC 9110, section 6.6.1, asks this of whoever forwards a reply.
        self._takes_events = head.is_event_stream and not head.is_opaque
        self._client.own_headers += self.attempt_headers
        self._client.begin(head.status, lines, length, first)

    def _fits_what_was_sent(self) -> bool:
        """Once our own head has promised events, a reply of another kind cannot pass."""
        head = self._head
        return not self._takes_events or head is None or head.is_event_stream

    def _held_error(self) -> Refused:
        assert self._head is not None
        status = self._head.status
        if status < 400:
            return Refused(502, "upstream_malformed", "The back end answered a stream with no events.")
        message = "" if self._head.is_opaque else error_words(bytes(self._held))
        return Refused(status, "upstream_error", message or f"The back end answered with status {status}.")
