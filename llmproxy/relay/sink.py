"""Where an attempt writes the reply that it receives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from llmproxy.protocol.replies.facts import Event
from llmproxy.relay.listener import Source


class Head(NamedTuple):
    status: int
    headers: Sequence[tuple[bytes, bytes]]  # The names are in lower case.
    length: int | None
    is_event_stream: bool
    is_json: bool
    is_opaque: bool  # The body is in an encoding that passes unread.
    was_decoded: bool  # The body comes without the encoding that `headers` name.


class Feed(Source, Protocol):
    """An attempt, as its sink sees it."""

    heard_at: float

    def reject(self) -> None:
        """Ends the attempt, because the sink cannot use its reply."""


class Sink(Protocol):
    def attach(self, feed: Feed | None) -> None:
        """Names the attempt to pause when the sink is full, until it is called with None."""

    def accepts_encoding(self, coding: str) -> bool:
        """If not, the attempt decodes the body."""

    def write_head(self, head: Head) -> None: ...

    def write_body(self, piece: bytes) -> None:
        """Takes a piece of a reply that is not a readable stream of events."""

    def write_events(self, events: Sequence[Event]) -> None: ...

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        """A way to send content events as the HTTP chunks that they came in, until the next write."""
