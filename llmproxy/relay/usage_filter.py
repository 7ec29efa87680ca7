"""Drops the event with a stream's usage, which the gateway asked for and the client did not."""

from collections.abc import Callable, Sequence

from llmproxy.protocol.replies.facts import Event, Json, as_object
from llmproxy.protocol.replies.stream import parse_event
from llmproxy.relay.sink import Feed, Head, Sink


class WithoutUsage:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write_events(self, events: Sequence[Event]) -> None:
        if kept := [rest for event in events if (rest := _without_usage(event))]:
            self._sink.write_events(kept)

    def attach(self, feed: Feed | None) -> None:
        self._sink.attach(feed)

    def accepts_encoding(self, coding: str) -> bool:
        return False

    def write_head(self, head: Head) -> None:
        self._sink.write_head(head)

    def write_body(self, piece: bytes) -> None:
        self._sink.write_body(piece)

    def chunk_writer(self) -> Callable[[bytes], None] | None:
        return self._sink.chunk_writer()


def _without_usage(event: Event) -> Event | None:
    if event.data is not None:
        return None if _is_only_usage(event.data) else event
    if b'"prompt_tokens"' not in event.raw:
        return event
    # A resumed stream's events come unparsed, and several at a time.
    kept = [each for each in event.raw.split(b"\n\n") if not _is_only_usage(parse_event(each))]
    return event._replace(raw=raw) if (raw := b"\n\n".join(kept)) else None


def _is_only_usage(event: Json | None) -> bool:
    data = as_object(event)
    return bool(data.get("usage")) and not data.get("choices") and not data.get("error")
