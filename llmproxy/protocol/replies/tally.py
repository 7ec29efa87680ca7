"""Measures a reply's output without a tokenizer, for replies that report no usage."""

from typing import NamedTuple

_OUTPUT_MEMBERS = frozenset(
    (
        *("content", "message", "refusal", "text"),
        *("reasoning", "reasoning_content", "thinking"),
        *("arguments", "function", "name", "partial_json", "tool_calls"),
    )
)
_MAX_DEPTH = 6
_MAX_SAMPLES = 16


class OutputTally(NamedTuple):
    events: int  # Those that carried output. A reply that is not streamed has none.
    size: int  # The bytes of their text.
    words: int  # Never more than its tokens.


NO_OUTPUT = OutputTally(0, 0, 0)


class ParsedOutput:
    """Counts every event, but keeps only a few, evenly spaced, and measures those when it is asked."""

    def __init__(self) -> None:
        self._events = 0
        self._samples: list[object] = []
        self._spacing = 1
        self._tokens = 0

    @property
    def count(self) -> int:
        return self._events + self._tokens

    def add(self, output: object) -> None:
        """Takes an event's text, or its delta in the shape of any API."""
        if not self._events % self._spacing:
            if len(self._samples) == _MAX_SAMPLES:
                del self._samples[1::2]
                self._spacing *= 2
            self._samples.append(output)
        self._events += 1

    def add_tokens(self, count: int) -> None:
        """Takes output that comes as token ids, each of which stands for an event."""
        self._tokens += count

    def tally(self) -> OutputTally:
        _, size, words = tally_of(self._samples)
        samples = len(self._samples) or 1
        return OutputTally(self.count, size * self._events // samples, words * self._events // samples)


def tally_of(output: object, events: int = 0) -> OutputTally:
    """Measures what a model wrote: text, reasoning and tool calls."""
    text = _text_in(output, 0).encode(errors="replace")
    return OutputTally(events, len(text), count_words(text))


def count_words(text: bytes | bytearray) -> int:
    """Counts the spaces before words. A run of them may be a single token, so it counts once at most."""
    return text.count(b" ") - 2 * text.count(b"  ")


def _text_in(output: object, depth: int) -> str:
    if type(output) is str:
        return output
    text = ""
    if type(output) is list and depth < _MAX_DEPTH:
        for item in output:
            text += _text_in(item, depth + 1)
    elif type(output) is dict and depth < _MAX_DEPTH:
        for name, value in output.items():
            # Some servers give the reasoning under both of its names.
            if (
                value
                and name in _OUTPUT_MEMBERS
                and not (name == "reasoning" and "reasoning_content" in output)
            ):
                text += value if type(value) is str else _text_in(value, depth + 1)
    return text
