"""Where a resume's attempts write: its questions to a collector, and the rest of the reply to a splicer."""

from collections.abc import Callable, Sequence

from llmproxy.protocol.replies.document import PARSED_WHOLE, parse_object
from llmproxy.protocol.replies.facts import Event, Json, Kind
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.protocol.resume.continuation import MAX_OUTPUT, Continuation
from llmproxy.protocol.resume.obstacles import NotResumable, Obstacle
from llmproxy.relay.sink import Feed, Head, Sink

_MAX_ANSWER = 16 * 2**20  # This holds the ids of two million tokens.


class _Reading:
    """A sink that reads all it gets, and stops its attempt when it cannot use that."""

    def __init__(self) -> None:
        self.refusal: NotResumable | None = None
        self._feed: Feed | None = None

    def attach(self, feed: Feed | None) -> None:
        self._feed = feed

    def accepts_encoding(self, coding: str) -> bool:
        return False

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return None

    def _refuse(self, refusal: NotResumable) -> None:
        self.refusal = self.refusal or refusal
        if self._feed:
            self._feed.reject()


class Collector(_Reading):
    """Keeps a reply's body, or the last event of a stream."""

    def __init__(self) -> None:
        super().__init__()
        self._body = bytearray()
        self._last_event: Json | None = None

    @property
    def answer(self) -> Json | None:
        return self._last_event or parse_object(self._body)

    def write_head(self, head: Head) -> None:
        """The attempt's outcome has the status."""

    def write_body(self, piece: bytes) -> None:
        self._body += piece
        if len(self._body) > _MAX_ANSWER:
            self._refuse(NotResumable(Obstacle.MEMORY, "the prompt has too many tokens"))

    def write_events(self, events: Sequence[Event]) -> None:
        for event in events:
            self._last_event = event.data or self._last_event


class Splicer(_Reading):
    """Passes a continuation's events on as the client's own. A failure's events never pass."""

    def __init__(self, continuation: Continuation, client: Sink, on_start: Callable[[], None]) -> None:
        super().__init__()
        self.has_delivered = False
        self._continuation = continuation
        self._client = client
        self._on_start = on_start
        self._is_server_error = False
        self._held: list[Event] = []  # These preludes wait for content.
        self._held_size = 0

    def expect_stream(self) -> None:
        self.refusal, self._held, self._held_size = None, [], 0
        self._continuation.expect_stream()

    def attach(self, feed: Feed | None) -> None:
        super().attach(feed)
        self._client.attach(feed)

    def write_head(self, head: Head) -> None:
        self._is_server_error = head.status >= 500
        if not (self._is_server_error or (head.is_event_stream and not head.is_opaque)):
            detail = f"the server answered the continuation with status {head.status}, and no stream"
            self._refuse(NotResumable(Obstacle.UNSUPPORTED, detail))

    def write_body(self, piece: bytes) -> None:
        if not self._is_server_error:
            self._refuse(NotResumable(Obstacle.MEMORY, "an event is too large to rewrite"))

    def write_events(self, events: Sequence[Event]) -> None:
        try:
            for event in events:
                if event.kind is Kind.PRELUDE:
                    self._hold(event)
                elif event.kind is Kind.CONTENT and not self.refusal:
                    held, self._held, self._held_size = self._held, [], 0
                    for each in (*held, event):
                        self._deliver(self._splice(each))
        except NotResumable as refusal:
            self._refuse(refusal)

    def close(self) -> None:
        """Ends the client's stream, once the server has no more to add."""
        self._deliver(self._continuation.closing())

    def _hold(self, event: Event) -> None:
        """An engine also closes a tool call that it aborts, and a client would run it."""
        self._held.append(event)
        self._held_size += len(event.raw)
        if self._held_size > _MAX_ANSWER:
            raise NotResumable(Obstacle.MEMORY, "the continuation has too many events without output")

    def _deliver(self, events: bytes) -> None:
        if events:
            if not self.has_delivered:
                self.has_delivered = True
                self._on_start()
            self._client.write_events([Event(Kind.CONTENT, events)])

    def _splice(self, event: Event) -> bytes:
        data = event.data
        if len(event.raw) > PARSED_WHOLE:
            data = parse_event(event.raw) if len(event.raw) <= MAX_OUTPUT else None  # It was only outlined.
        if data is None and self._continuation.is_finished:
            return b""  # This is OpenAI's `[DONE]`, which `close` writes if the client's API has one.
        if data is None or data.get("error") or data.get("type") == "error":
            raise NotResumable(Obstacle.MISMATCH, "the continuation has an event that does not belong in it")
        return self._continuation.splice(data)
