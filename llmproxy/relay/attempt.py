"""One exchange with one endpoint. It writes the reply to a sink, and gives a frozen outcome.

It does not know who called it, or what will follow.
"""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from llmproxy.contract import Abort, Outcome
from llmproxy.protocol.compression import CODINGS, Decoder
from llmproxy.protocol.failure import Failure
from llmproxy.protocol.replies.document import Document
from llmproxy.protocol.replies.facts import Event, Kind
from llmproxy.protocol.replies.reader import Reader
from llmproxy.protocol.replies.stream import EventStream
from llmproxy.relay.deadlines import Deadlines
from llmproxy.relay.pacing import Pacer
from llmproxy.relay.sink import Head, Sink
from llmproxy.relay.watchdog import TICK, Watchdog
from llmproxy.upstream.exchange import Exchange

_MAX_DECODED_PIECE = 16 * 2**20
# The line that opens a chunk of HTTP/1.1, by the length of the whole chunk with its framing.
_SIZE_LINES = {len(b"%x" % size) + size + 4: b"%x\r\n" % size for size in range(1, 2048)}


class Watcher(Protocol):
    """Whoever an attempt tells how it is getting on."""

    def first_token(self, attempt: "Attempt", at: float) -> None: ...

    def progress(self, attempt: "Attempt", at: float) -> None:
        """Whatever the endpoint sent before `at` has been read."""


class Attempt(Exchange):
    def __init__(
        self,
        rank: int | None,
        reader: Reader,
        sink: Sink,
        deadlines: Deadlines,
        watchdog: Watchdog,
        pacer: Pacer,
        watcher: Watcher,
    ) -> None:
        """`rank` is the data-parallel rank that we asked for, if any."""
        super().__init__()
        self.heard_at = 0.0
        self.check_at = 0.0
        self._rank = rank
        self._reader = reader
        self._sink = sink
        self.deadlines = deadlines
        self._watchdog = watchdog
        self._pacer = pacer
        self._watcher = watcher
        self._awaits_first_token = True
        self._decoder: Decoder | None = None
        self._stream: EventStream | None = None
        self._document: Document | None = None
        self._body_size = 0
        self._text_events: list[bytes] = []
        self._write_chunk: Callable[[bytes], None] | None = None  # Set while the parser is between chunks.

    def outcome(self) -> Outcome:
        reader, failure, detail = self._reader, self.failure, self.detail
        lacks_rank = reader.error is not None and reader.error.lacks_rank
        if reader.ended and not reader.failed:
            # The last event makes a stream whole. SDKs hang up at it, without waiting for HTTP's own ending.
            failure = None
        # No SDK raises at an abort's own ending, so that is never passed on.
        is_whole = failure is None and not reader.aborted
        if lacks_rank:
            # A rank that the client named is the client's mistake, so that error is passed on.
            if is_whole and self._rank is not None:
                failure, detail = Failure.NO_SUCH_RANK, f"it has no rank {self._rank}"
        elif failure is not Failure.CLIENT_LEFT:
            failure, detail = _reported_failure(self.status, reader) or (failure, detail)
        return Outcome(
            failure,
            detail,
            self.status,
            is_whole,
            reader.has_output,
            self.heard_at,
            reader.usage,
            reader.error,
        )

    def abort(self, abort: Abort) -> None:
        if self.heard_at <= abort.heard_at and not self.deadlines.paused_at:
            self.end(abort.failure, abort.detail)

    # The exchange's side.

    def on_sent(self) -> None:
        self.heard_at = self.deadlines.sent_at = self.sent_at
        self.check_at = self.sent_at + TICK
        self._watchdog.watched.add(self)
        self._sink.attach(self)

    def on_head(self) -> None:
        fields = dict(self.headers)
        media_type = fields.get(b"content-type", b"").partition(b";")[0].strip().lower()
        coding = fields.get(b"content-encoding", b"identity").decode("latin-1").lower()
        # An error must be read to be judged.
        if coding in CODINGS and (self.status >= 400 or not self._sink.accepts_encoding(coding)):
            self._decoder = Decoder()
        is_opaque = coding != "identity" and not self._decoder
        is_event_stream = media_type == b"text/event-stream" and self.status < 300
        is_json = media_type == b"application/json"
        if is_event_stream and not is_opaque:
            self._stream = EventStream(self._reader)
            if self.length is None and not self.until_close and not self._decoder:
                self.connection.on_data = self._read_chunks
        elif not is_opaque and not media_type.startswith(b"audio/"):
            self._document = Document()
        self._reader.read_head(fields)
        self.deadlines.streams |= is_event_stream
        if self.status >= 500:
            self._expect_end()
        self._sink.write_head(
            Head(
                self.status,
                self.headers,
                self.length,
                is_event_stream,
                is_json,
                is_opaque,
                bool(self._decoder),
            )
        )

    def _read_chunks(self, data: bytes) -> None:
        """Runs for every event of every stream.

        A read is nearly always one whole chunk with one text event, which the client needs framed just
        so. It passes as it is, around the HTTP parser and the JSON parser.
        """
        write, line, stream = self._write_chunk, _SIZE_LINES.get(len(data)), self._stream
        assert stream is not None
        is_one_chunk = line and data[: len(line)] == line and data[-2:] == b"\r\n"
        if write and line and is_one_chunk and stream.take_text_event(data[len(line) : -2]):
            self.heard_at = monotonic()
            write(data)
            return
        self._pacer.check_overdue()
        self.parser.feed_data(data)
        self._pass_text_events()
        # The body so far ends with an event, so this CRLF is no part of it. It closes a chunk.
        between_chunks = data.endswith(b"\n\n\r\n") and stream.is_between_events and not self.ended
        self._write_chunk = self._sink.chunk_writer() if between_chunks else None

    def _pass_text_events(self) -> None:
        """On a busy core a read brings several text events, which then go out in one write."""
        if self._text_events:
            self.heard_at = monotonic()
            self._sink.write_events([Event(Kind.CONTENT, b"".join(self._text_events))])
            self._text_events.clear()

    def on_body(self, piece: bytes) -> None:
        if self._write_chunk and self._stream and self._stream.take_text_event(piece):
            self._text_events.append(piece)
            return
        self._pass_text_events()
        if self._decoder and not self.ended:
            try:
                piece = self._decoder.decode(piece, _MAX_DECODED_PIECE)
            except ValueError:
                self.end(Failure.MALFORMED, "the reply cannot be decompressed")
        if self.ended or not piece:
            return
        self._body_size += len(piece)
        if self._stream and self._stream.is_readable:
            self._read_events(self._stream, piece)
            return
        self.heard_at = monotonic()
        self.deadlines.has_output = True
        if self._document:
            self._document.feed(piece)
        self._sink.write_body(piece)

    def _read_events(self, stream: EventStream, piece: bytes) -> None:
        self._pass_events(stream.feed(piece))
        if not stream.is_readable:
            self._sink.write_body(stream.give_up())

    def _pass_events(self, events: list[Event]) -> None:
        if any(event.kind is not Kind.KEEP_ALIVE for event in events):
            self.heard_at = monotonic()
        if self._reader.has_output and self._awaits_first_token:
            self.deadlines.has_output = True
            self._awaits_first_token = False
            self._watcher.first_token(self, self.heard_at)
            self._pacer.add(self)
        if self._reader.failed or self._reader.error:
            self._expect_end()
        if events:
            self._sink.write_events(events)

    def _expect_end(self) -> None:
        self.deadlines.expect_end()
        self.check_at = 0.0

    def on_message_end(self) -> Failure | None:
        self._pass_text_events()
        if self._decoder and self._decoder.unfinished:
            return Failure.RESET
        if self._stream:
            rest = self._stream.end()
            if rest is None:
                return Failure.RESET
            self._pass_events(rest)
        elif self._document and (body := self._document.value()) is not None:
            self._reader.read_body(body)
        if self.status >= 500 or self._reader.failed:
            self.keep_alive = False  # Behind one address, a new connection may reach another server.
        if self.until_close and self.status == 200:
            # Nothing in HTTP tells this ending from a crash, so the content must.
            is_whole = self._reader.may_end_here if self._stream else self._body_size > 0
            return None if is_whole else Failure.RESET
        return None

    def on_end(self) -> None:
        self._pass_text_events()
        self._write_chunk = None
        self._awaits_first_token = False
        self._sink.attach(None)
        self._watchdog.watched.discard(self)
        self._pacer.discard(self)
        self.resume()

    # The sink's side.

    def pause(self) -> None:
        if not self.connection.closed:
            self.deadlines.paused_at = monotonic()
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        if self.deadlines.paused_at and not self.connection.closed:
            self.deadlines.paused_at = 0.0
            self.heard_at = monotonic()
            self.connection.transport.resume_reading()

    def client_left(self) -> None:
        self.end(Failure.CLIENT_LEFT)

    def reject(self) -> None:
        self.end(Failure.REJECTED)

    # The pacer's side.

    def pace(self, may_read: bool) -> None:
        if not self.deadlines.paused_at:
            self.connection.set_reading(may_read)

    # The watchdog's side.

    def check_time(self, now: float) -> None:
        if self._reader.has_output and not self._reader.transcript.is_wanted:
            self._reader.transcript.forget()
        read_up_to = min(now, self._pacer.read_up_to)
        if expired := self.deadlines.expired(read_up_to, self.heard_at):
            self.end(*expired)
            return
        self.check_at = self.deadlines.next_check(now, self.heard_at)
        if not self.deadlines.paused_at:
            self._watcher.progress(self, read_up_to)

    def postpone(self, seconds: float, now: float) -> None:
        self.heard_at = min(self.heard_at + seconds, now)
        self.deadlines.postpone(seconds, now)


def _reported_failure(status: int, reader: Reader) -> tuple[Failure, str] | None:
    """What the reply itself says went wrong. That is the cause, however the connection then ended."""
    if status >= 500:
        return _failure_of(status), f"status {status}"
    if status >= 300 or not reader.failed:
        return None
    if reader.error:
        return _failure_of(reader.error.status), "the engine reported an error in its reply"
    return Failure.ABORTED, "the engine aborted the request"


def _failure_of(status: int) -> Failure:
    if status in (503, 529):  # The second is Anthropic's.
        return Failure.BUSY
    return Failure.BAD_GATEWAY if status == 502 else Failure.SERVER_ERROR
