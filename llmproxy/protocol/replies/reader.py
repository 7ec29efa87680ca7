"""The contract of a reply reader, and what all APIs have in common."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from llmproxy.protocol.replies.facts import (
    EngineError,
    Json,
    Kind,
    Output,
    Usage,
    as_count,
    as_object,
    read_error,
)
from llmproxy.protocol.replies.tally import NO_OUTPUT, OutputTally, ParsedOutput
from llmproxy.protocol.replies.transcript import Transcript

_MAX_ID = 256


class Reading(NamedTuple):
    """What a reply showed of its output, from which its usage is estimated if it reported none."""

    id: str
    tally: OutputTally
    finished: bool
    may_end_here: bool
    choices_at_limit: int
    runs_in_background: bool
    audio_seconds: int


class Reader:
    """Collects the facts of one reply from its parsed body or events.

    This class itself knows only errors, and usage in OpenAI's shapes.
    """

    # The member whose string is a text event's text. See `EventPattern`.
    text_member: ClassVar[bytes] = b""

    def __init__(self) -> None:
        self.id = ""  # It is the one in the reply's body.
        self.usage: Usage | None = None
        self.error: EngineError | None = None
        self.aborted = False  # The engine ended the request early, as it does when it is told to stop.
        self.has_output = False  # The first token has come.
        self.finished = False  # The engine has said why generation ended.
        self.ended = False  # The stream's last event has come.
        # `read_event` never sees the `text_events` of this.
        self.transcript = Transcript()
        self.choices_at_limit = 0  # How many of the reply's choices ended for lack of room.
        self.runs_in_background = False  # The engine goes on after this reply, which has no usage yet.
        self.audio_seconds = 0  # A transcription reports this in place of its prompt's tokens.
        self._parsed_output = ParsedOutput()
        self._body_output: OutputTally | None = None  # A body is measured only if it has no usage.

    @property
    def failed(self) -> bool:
        error = self.error
        return self.aborted or (error is not None and (error.status >= 500 or error.lacks_rank))

    @property
    def may_end_here(self) -> bool:
        """Whether a stream that stops now is whole. It matters where HTTP does not mark the end."""
        return not self.text_member or self.finished or self.ended or self.error is not None

    def reading(self) -> Reading:
        return Reading(
            self.id,
            self.output_tally(),
            self.finished,
            self.may_end_here,
            self.choices_at_limit,
            self.runs_in_background,
            self.audio_seconds,
        )

    def output_tally(self) -> OutputTally:
        if self._body_output:
            return self._body_output
        text = self.transcript
        if not (self._parsed_output.count or text.text_events):
            return NO_OUTPUT
        events, size, words = self._parsed_output.tally()
        return OutputTally(events + text.text_events, size + text.text_size, words + text.text_words)

    def read_head(self, fields: Mapping[bytes, bytes]) -> None:
        """Takes the reply's headers, by their names in lower case."""

    def read_body(self, body: Json) -> None:
        """Takes a reply that is not streamed."""
        self._read_id(body)
        if body.get("error"):
            self.error = read_error(body["error"])
        self._read_usage(body.get("usage"))

    def read_event(self, data: Json) -> Kind:
        """Takes the next event of a stream."""
        if data.get("type") == "ping":
            return Kind.KEEP_ALIVE
        if data.get("error") or data.get("type") == "error":
            self.error = read_error(data.get("error") or data)
            kind = Kind.CONTENT
        else:
            kind = self._read_event(data)
        return Kind.FAILURE if self.aborted or self.error else kind

    def read_done(self) -> Kind:
        """Takes OpenAI's `[DONE]`."""
        self.ended = True
        self.read_end()
        return Kind.FAILURE if self.aborted or self.error else Kind.CONTENT

    def read_unknown(self) -> Kind:
        """Takes data that is no JSON object. It may well be output, so it is never withheld."""
        self.has_output = True
        return Kind.FAILURE if self.aborted or self.error else Kind.CONTENT

    def read_end(self) -> None:
        """Takes the end of a stream. vLLM aborts a queued request by ending it with nothing in it."""
        if self.text_member and not (self.has_output or self.finished or self.error):
            self.aborted = True

    def text_of(self, data: Json) -> str | None:
        """The text of an event that says nothing else. None for any other event."""
        return None

    def output_of(self, data: Json) -> Output | None:
        """The output of an event that adds only text or reasoning. None for any other event."""
        text = self.text_of(data)
        return None if text is None else Output(text)

    def _read_event(self, data: Json) -> Kind:
        self._read_usage(data.get("usage"))
        self.has_output = True
        return Kind.CONTENT

    def _read_id(self, holder: Json) -> None:
        given = holder.get("id")
        if not self.id and isinstance(given, str) and len(given) <= _MAX_ID:
            self.id = given

    def _read_usage(self, usage: object) -> None:
        """OpenAI has two sets of names: the completions APIs use the first, and the later APIs the second."""
        if type(usage) is not dict:
            return
        if "prompt_tokens" in usage:
            self._take_usage(usage, "prompt_tokens", "completion_tokens", "prompt_tokens_details")
        else:
            self._take_usage(usage, "input_tokens", "output_tokens", "input_tokens_details")

    def _take_usage(self, usage: Json, prompt_name: str, output_name: str, details_name: str) -> None:
        if (prompt := as_count(usage.get(prompt_name))) is not None:
            cached = as_count(as_object(usage.get(details_name)).get("cached_tokens"))
            self.usage = Usage(prompt, as_count(usage.get(output_name)) or 0, cached)
