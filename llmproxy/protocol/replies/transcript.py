"""What a stream has said so far, in the least memory from which it could be continued."""

import orjson

from llmproxy.protocol.replies.facts import Event, Kind, Output
from llmproxy.protocol.replies.tally import count_words

# A stream of plain text has only a handful of other events.
MAX_OTHER_EVENTS = 32


class Transcript:
    """Of an event with plain output, only the output is kept."""

    def __init__(self) -> None:
        # These two have JSON's escapes, and no quotes around them.
        self.reasoning = bytearray()
        self.text = bytearray()
        self.text_events = 0  # The events that `EventStream.take_text_event` took, which no reader saw.
        self.parsed_output_events = 0
        self.event_count = 0  # Of the parsed events that the client has had.
        self._parsed_events = 0
        self.first = b""
        self._others: list[bytes] = []
        self._delivered_others = 0  # A prelude is held until content follows it.
        self.is_wanted = False  # Whoever sets this bounds its size.
        self.is_whole = True
        self.is_plain = True  # Its events are all here, and no reasoning came after text.
        self._events_size = 0
        self._text_size_offset = 0
        self._text_words_offset = 0

    @property
    def size(self) -> int:
        return len(self.reasoning) + len(self.text) + self._events_size

    @property
    def text_size(self) -> int:
        """The bytes of text in the `text_events`, forgotten or not."""
        return self._text_size_offset + len(self.text)

    @property
    def others(self) -> list[bytes]:
        """The events without plain output that the client has had."""
        return self._others[: self._delivered_others]

    @property
    def text_words(self) -> int:
        return self._text_words_offset + count_words(self.text)

    def add(self, event: Event, output: Output | None) -> None:
        if not self.is_whole:
            return
        self._parsed_events += 1
        if not self.first:
            self.first = event.raw
            self._events_size += len(event.raw)
        if output is not None:
            self._add_output(output)
        elif len(self._others) < MAX_OTHER_EVENTS:
            self._others.append(event.raw)
            self._events_size += len(event.raw)
        else:
            self.is_plain = False
        if event.kind is Kind.CONTENT:
            self._delivered_others = len(self._others)
            self.event_count = self._parsed_events

    def forget(self) -> None:
        """Frees the memory. The relay goes on adding to `text`, so its owner calls this now and then."""
        self.is_whole = self.is_wanted = False
        self._text_size_offset += len(self.text)
        self._text_words_offset += count_words(self.text)
        self._events_size = 0
        self.first = b""
        self.reasoning.clear()
        self.text.clear()
        self._others.clear()

    def _add_output(self, output: Output) -> None:
        if output.reasoning:
            self.is_plain &= not self.text
            self.reasoning += orjson.dumps(output.reasoning)[1:-1]
        if output.text:
            escaped = orjson.dumps(output.text)[1:-1]
            self.text += escaped
            self._text_size_offset -= len(escaped)
            self._text_words_offset -= output.text.count(" ")
        self.parsed_output_events += any(output)
