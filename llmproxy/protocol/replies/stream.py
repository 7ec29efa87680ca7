"""Cuts a stream of server-sent events into whole events, and has a reader say what each one is.

No fact depends on how the network split the bytes.
"""

import json
import re
from typing import NamedTuple

import orjson

from llmproxy.protocol.replies.document import PARSED_WHOLE, Document, parse_object
from llmproxy.protocol.replies.facts import Event, Json, Kind
from llmproxy.protocol.replies.reader import Reader

# An event waits here until it is whole. After a larger one, the rest of the stream passes unread.
MAX_EVENT = 32 * 2**20

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")
_DATA_FIELD = re.compile(rb"(?:^|[\r\n])data:")
_BOM = b"\xef\xbb\xbf"
_QUOTE = ord('"')
_DIGITS = b"0123456789"
_MARKER = "\x01marker"
# A pattern that no event has repeated is dropped for a new one this often, and then no more.
_PATTERN_TRIES = 3


class EventPattern(NamedTuple):
    """The bytes of a text event around its text: up to its opening quote, and from its closing quote on.

    Bytes with this start and this end, and no quote between them, are the same JSON with another text.
    """

    prefix: bytes
    suffix: bytes
    suffix_without_digits: bytes  # The Responses API numbers its events.


class EventStream:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.is_readable = True
        self._transcript = reader.transcript
        self._unfinished = bytearray()
        self._large: Document | None = None  # The data of an unfinished event that is too large to parse.
        self._fed = 0  # How much of `_unfinished` has gone to `_large`.
        self._pattern: EventPattern | None = None
        self._pattern_tries = _PATTERN_TRIES

    @property
    def is_between_events(self) -> bool:
        return self.is_readable and not self._unfinished

    def take_text_event(self, event: bytes) -> bool:
        """Takes these bytes if they are one event that differs from an earlier one only in its text.

        That is so for nearly every event of a stream, and it costs a fraction of parsing the event.
        """
        if self._pattern is None or self._unfinished:
            return False
        prefix, suffix, suffix_without_digits = self._pattern
        text_start = len(prefix)
        text_end = event.find(_QUOTE, text_start)
        rest = event[text_end:]
        if event[:text_start] != prefix or (
            rest != suffix and rest.translate(None, _DIGITS) != suffix_without_digits
        ):
            return False
        self._pattern_tries = _PATTERN_TRIES
        transcript = self._transcript
        transcript.text += event[text_start:text_end]
        transcript.text_events += 1
        return True

    def feed(self, piece: bytes) -> list[Event]:
        """Gives the events that this piece completes."""
        events = []
        buffer = self._unfinished
        start, searched = 0, max(len(buffer) - 2, 0)
        buffer += piece
        for end in _EVENT_END.finditer(buffer, searched):
            events.append(self._read(bytes(buffer[start : end.end()])))
            start = end.end()
        del buffer[:start]
        if len(buffer) > MAX_EVENT:
            self.is_readable = False
        elif len(buffer) > PARSED_WHOLE:
            self._outline(buffer)
        return events

    def give_up(self) -> bytes:
        """Gives the start of the event that made the stream unreadable."""
        self._pattern = self._large = None
        self._transcript.forget()
        self.reader.read_unknown()
        rest = bytes(self._unfinished)
        self._unfinished.clear()
        return rest

    def end(self) -> list[Event] | None:
        """Gives what is left when the body has ended properly, or None if that is a torn event."""
        events = []
        if rest := bytes(self._unfinished):
            self._unfinished.clear()
            data = _data_of(rest)
            is_torn = rest.lstrip().startswith(b"event:") if data is None else not _is_whole(data)
            if is_torn and not self.reader.finished:
                return None
            # A body that is not made of events at all is the client's to judge.
            is_foreign = data is None and not rest.lstrip().startswith(b":") and rest.strip()
            events.append(Event(self.reader.read_unknown(), rest) if is_foreign else self._read(rest))
        self.reader.read_end()
        return events

    def _read(self, raw: bytes) -> Event:
        event = self._parse(raw)
        if event.kind is Kind.CONTENT or event.kind is Kind.PRELUDE:
            self._transcript.add(event, self.reader.output_of(event.data) if event.data else None)
        return event

    def _parse(self, raw: bytes) -> Event:
        if len(raw) > PARSED_WHOLE:
            document = self._outline(raw)
            self._large, self._fed = None, 0
            return self._classify(raw, document.value()) if document else Event(Kind.KEEP_ALIVE, raw)
        text = _data_of(raw)
        if not text:
            return Event(Kind.KEEP_ALIVE, raw)
        if text == b"[DONE]":
            return Event(self.reader.read_done(), raw)
        event = self._classify(raw, parse_object(text))
        if event.kind is Kind.CONTENT and event.data and self.reader.has_output and self._pattern_tries:
            self._learn_pattern(event)
        return event

    def _classify(self, raw: bytes, data: Json | None) -> Event:
        kind = self.reader.read_unknown() if data is None else self.reader.read_event(data)
        if kind is not Kind.CONTENT:
            # What follows must go the long way too, so that it cannot overtake this event.
            self._pattern = None
        return Event(kind, raw, data)

    def _learn_pattern(self, event: Event) -> None:
        """A search proposes where the text stands. Parsing the event with another text there proves it."""
        reader = self.reader
        if (text := reader.text_of(event.data)) is None:
            return
        self._pattern_tries -= 1
        key = event.raw.find(b'"%b":' % reader.text_member)
        for spelling in (orjson.dumps(text), json.dumps(text).encode()):
            start = event.raw.find(spelling, key + len(reader.text_member) + 3)
            if key >= 0 and start >= 0:
                before, after = event.raw[:start], event.raw[start + len(spelling) :]
                probe = parse_event(before + orjson.dumps(_MARKER) + after)
                if probe and reader.text_of(probe) == _MARKER != text:
                    suffix = b'"' + after
                    self._pattern = EventPattern(before + b'"', suffix, suffix.translate(None, _DIGITS))
                return

    def _outline(self, event: bytes | bytearray) -> Document | None:
        """Feeds a large event's data to its document as it comes. None while it has no data."""
        if self._large is None:
            if not (field := _DATA_FIELD.search(event, 0, PARSED_WHOLE)):
                return None
            self._large, self._fed = Document(), field.end()
        self._large.feed(bytes(event[self._fed :]))
        self._fed = len(event)
        return self._large


def parse_event(event: bytes) -> Json | None:
    """Parses a whole event of any size at once."""
    return parse_object(_data_of(event) or b"")


def _data_of(event: bytes) -> bytes | None:
    """None for an event without data, such as a comment."""
    lines = [line[5:] for line in event.removeprefix(_BOM).splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines).strip() if lines else None


def _is_whole(data: bytes) -> bool:
    return data == b"[DONE]" or (len(data) <= PARSED_WHOLE and parse_object(data) is not None)
