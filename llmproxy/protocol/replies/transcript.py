"""What a stream has said so far, in the least memory from which it could be continued."""

from typing import NamedTuple

from llmproxy.protocol.replies.facts import Event, Kind, count_words

_ENTRY_SIZE = 128  # What Python needs for an entry, beside its bytes.


class Entry(NamedTuple):
    kind: Kind
    raw: bytes
    text_before: int  # How much of `Transcript.text` came before it.


class Transcript:
    """Of an event that repeats an earlier one but for its text, only that text is kept."""

    def __init__(self) -> None:
        self.text = bytearray()  # It has JSON's escapes, and no quotes around it.
        self.text_events = 0
        self.entries: list[Entry] = []  # All other events.
        self.is_whole = True
        self._entries_size = 0
        self._forgotten_text = 0
        self._forgotten_words = 0

    @property
    def size(self) -> int:
        return len(self.text) + self._entries_size

    @property
    def text_size(self) -> int:
        """The bytes of text in the `text_events`, forgotten or not."""
        return self._forgotten_text + len(self.text)

    @property
    def text_words(self) -> int:
        return self._forgotten_words + count_words(self.text)

    def add(self, event: Event) -> None:
        if self.is_whole:
            self.entries.append(Entry(event.kind, event.raw, len(self.text)))
            self._entries_size += len(event.raw) + _ENTRY_SIZE

    def forget(self) -> None:
        """Frees the memory. The relay goes on adding to `text`, so its owner calls this now and then."""
        self.is_whole = False
        self._forgotten_text += len(self.text)
        self._forgotten_words += count_words(self.text)
        self._entries_size = 0
        self.text.clear()
        self.entries.clear()
