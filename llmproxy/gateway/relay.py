"""Passes one attempt's reply to the client as it arrives.

A reply *commits* when its head goes to the client, which is at its first body byte. Until then the
client has seen nothing, and the attempt can be given up for another. After that it is whole or cut.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from llmproxy.config.schema import Timeouts
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.headers import accepts_encoding, end_to_end
from llmproxy.gateway.outcomes import explain, judge
from llmproxy.gateway.routing import Routing
from llmproxy.gateway.watchdog import TICK, Watchdog
from llmproxy.protocol import reply
from llmproxy.protocol.compression import CODINGS, Decoder
from llmproxy.protocol.errors import Refused, error_event
from llmproxy.protocol.reply import WINDOW
from llmproxy.protocol.routes import Route
from llmproxy.upstream.exchange import Exchange
from llmproxy.upstream.failure import Failure

# vLLM sends a role-only event just before the first token, or just before an abort. It is held this
# long at most to see which.
_OPENING_HOLD = 0.05
_LONGEST_CHECK_INTERVAL = 5.0
_MAX_DECODED_PIECE = 16 * 2**20
_ABORTED = "the engine aborted the request"
_MOST_RECENT = 2 * WINDOW
# The line that opens a chunk of HTTP/1.1, by the length of the whole chunk with its framing.
_SIZE_LINES = {len(b"%x" % size) + size + 4: b"%x\r\n" % size for size in range(1, WINDOW)}


class Caller(Protocol):
    """What a relay needs of the request it serves."""

    client: Downstream
    route: Route
    stream: bool
    timeouts: Timeouts
    routing: Routing
    watchdog: Watchdog

    def grant_retry(self, failure: Failure) -> bool: ...

    def has_alternative(self) -> bool:
        """Whether a retry would find a ready endpoint."""

    def committing(self, endpoint: Endpoint) -> None:
        """No further attempt will follow."""

    def first_token(self, now: float) -> None: ...

    def response_created(self, response_id: str) -> None: ...


class Relay(Exchange):
    __slots__ = (
        "_caller", "_client", "_decoder", "_events", "_finder", "_flowing", "_has_token", "_head", "_held",
        "_hold_timer", "_lease", "_lines", "_opaque", "_paused_at", "_recent", "_tail", "_wants_id",
        "_write_chunk", "check_at", "committed", "declined", "first_token_at", "heard_at", "judged",
    )  # fmt: skip

    def __init__(self, caller: Caller, lease: Lease) -> None:
        Exchange.__init__(self)
        self._caller, self._client, self._lease = caller, caller.client, lease
        self.committed = False
        self.declined = False  # the reply was turned down for a retry that has been granted
        self.judged = False  # the endpoint's health has been told of the outcome
        self.first_token_at = 0.0  # of a stream
        self.heard_at = 0.0  # when the last piece came
        self.check_at = self._paused_at = 0.0
        self._flowing = False  # nothing is left to look for until the end
        self._opaque = False  # it passes in an encoding that we do not read
        self._events = self._has_token = self._wants_id = False
        self._head = self._tail = b""  # the body's first and, once it has ended, last WINDOW bytes
        self._recent = bytearray()  # what becomes the tail; cut back only now and then, to spare copies
        self._write_chunk: Callable[[bytes], None] | None = None  # set while the parser is between chunks
        self._held = self._lines = b""
        self._decoder: Decoder | None = None
        self._finder: reply.FirstTokenFinder | None = None
        self._hold_timer: asyncio.TimerHandle | None = None

    def usage(self) -> reply.Usage | None:
        return reply.read_usage(self._head, self._tail, self._caller.route.api)

    def on_sent(self) -> None:
        self.heard_at = self.sent_at
        self.check_at = self.sent_at + TICK  # so a quick reply is never checked
        self._client.feed_from(self)
        self._caller.watchdog.watched.add(self)

    def on_head(self) -> None:
        if self.status in (502, 503) and self._decline(_status_failure(self.status)):
            return
        dropped = self._caller.routing.not_returned
        for name, value in self.headers:
            if name == b"content-type":
                self._events = value[:17].lower() == b"text/event-stream"
            elif name == b"content-encoding" and (coding := value.decode("latin-1").lower()) != "identity":
                if coding in CODINGS and self._must_decode(coding):
                    self._decoder, self.length, dropped = Decoder(), None, dropped | {name}
                else:
                    self._opaque = True
        self._lines = end_to_end(self.headers, dropped)
        if self._events:
            self._lines += b"X-Accel-Buffering: no\r\n"
            if self.length is None and not self.until_close:
                self.connection.on_data = self._read_events
        if self.status == 200 and not self._opaque:
            self._finder = reply.FirstTokenFinder() if self._events else None
            self._wants_id = self._caller.route.path == "/v1/responses"

    def _must_decode(self, coding: str) -> bool:
        # A stored response's id must be read even from a back end that compresses unasked.
        accepted = self._client.headers.get("Accept-Encoding", "")
        return self._caller.route.stores or not accepts_encoding(accepted, coding)

    def _read_events(self, data: bytes) -> None:
        """Runs for every event of every stream.

        A read is nearly always one whole chunk, which the client needs framed just so. Passing it on as it
        is, around the parser, saves a twentieth of an event's CPU.
        """
        write, line = self._write_chunk, _SIZE_LINES.get(len(data))
        if write and line and data[: len(line)] == line and data[-2:] == b"\r\n":  # faster than startswith
            self._passed(data[len(line) : -2])
            write(data)
        else:
            self._parser.feed_data(data)
            # The read ends in a CRLF that is no part of the body and ends no size line: it closes a chunk.
            between = self._flowing and data.endswith(b"\n\n\r\n") and self._recent.endswith(b"\n\n")
            self._write_chunk = self._client.chunk_writer if between else None

    def on_body(self, piece: bytes) -> None:
        if self._flowing:
            self._client.send_piece(piece)
            self._passed(piece)
        elif self.ended:
            return
        elif len(piece) == self.length and not (self._events or self._wants_id or reply.was_aborted(piece)):
            # The usual unstreamed reply: all in one piece. It commits as it ends, within this read.
            self._held, self._head, self._tail = piece, piece[:WINDOW], piece[-WINDOW:]
            self.heard_at = monotonic()
        else:
            self._inspect(piece)

    def _passed(self, piece: bytes) -> None:
        self.heard_at = monotonic()
        self._recent += piece
        if len(self._recent) > _MOST_RECENT:
            del self._recent[:-WINDOW]

    def _inspect(self, piece: bytes) -> None:
        self.heard_at = monotonic()
        if self._decoder:
            try:
                piece = self._decoder.decode(piece, _MAX_DECODED_PIECE)
            except ValueError:
                self.end(Failure.MALFORMED, "the reply cannot be decompressed")
                return
        if not piece or not self._look_into(piece):
            return
        if self.committed:
            self._client.send_piece(piece)
        else:
            self._held += piece
            if self._has_token or len(self._held) > WINDOW or self._caller.route.stores:
                self._commit()
            elif self._hold_timer is None:
                self._hold_timer = self.connection.loop.call_later(_OPENING_HOLD, self._commit)
        head_known = len(self._head) == WINDOW or not (self._wants_id or self._caller.route.usage_in_head)
        self._flowing = self._has_token and head_known and not self._decoder and not self.ended

    def _look_into(self, piece: bytes) -> bool:
        """False when the attempt was given up."""
        self._head += piece[: WINDOW - len(self._head)]
        self._passed(piece[-WINDOW:])
        if self._wants_id and (found := reply.response_id(self._head)):
            self._wants_id = False
            self._caller.response_created(found)
        finder = self._finder
        if self._has_token or (finder and not finder.found_in(piece)):
            return True
        self._has_token, self._finder = True, None
        if finder.aborted if finder else self.status == 200 and reply.was_aborted(piece):
            return not self._decline(Failure.ABORTED)
        if (
            self._events
            and self.status == 200
            and self._caller.route.computes
            and not (finder and finder.failed)
        ):
            self.first_token_at = self.heard_at
            self._lease.first_token(self.heard_at)
            self._caller.first_token(self.heard_at)
        return True

    def _decline(self, failure: Failure) -> bool:
        if self.committed:
            return False
        detail = _ABORTED if failure is Failure.ABORTED else f"status {self.status}"
        # The verdict comes first. A server that stops fails all its requests in one turn of the loop,
        # and they move free of the retry budget only once it is known to be lost.
        judge(self._lease, self.status, failure, detail, self.heard_at, monotonic())
        self.judged = True
        if self._caller.grant_retry(failure):
            self.declined = True
            self.end(failure, detail)
        return self.declined

    def _commit(self) -> None:
        if not self.committed:
            held, self._held, self.committed = self._held, b"", True
            self._caller.committing(self._lease.endpoint)
            self._client.begin(self.status, self._lines, self.length, held)

    def on_end(self) -> None:
        self._stop()
        if self.failure is None:
            if (self.until_close or self._decoder) and self._is_truncated():
                self.failure = Failure.RESET
                self.detail = "the connection was closed before the reply was whole"
        elif self.failure is Failure.CLIENT_LEFT and self.committed and reply.ends_with_done(self._tail):
            self.failure = None  # SDKs hang up at `[DONE]`, without waiting for HTTP's own ending
        elif self.declined or self.failure is Failure.CLIENT_LEFT:
            return
        if self.failure is None:
            self._finish()
        elif self.committed or self._held:
            self.cut(explain(self.failure, self.detail))

    def _finish(self) -> None:
        self._commit()
        self._client.finish()
        if self.status >= 500:
            self.failure, self.detail = _status_failure(self.status), f"status {self.status}"
        elif reply.was_aborted(self._tail):
            self.failure, self.detail = Failure.ABORTED, _ABORTED
        elif self._events and reply.reports_fault(self._tail):
            self.failure, self.detail = Failure.SERVER_ERROR, "the engine reported an error in a stream"

    def _is_truncated(self) -> bool:
        if self._decoder and self._decoder.unfinished:
            return True
        if self.until_close and self.status == 200 and not self._opaque:
            api = self._caller.route.api
            return not reply.has_last_event(self._tail, api) if self._events else not self._tail
        return False

    def cut(self, error: Refused) -> None:
        """In the middle of an event an error event would be misread, so there the cut alone must tell."""
        self._commit()
        readable = self._events and not self._opaque and self.length is None
        speak = readable and reply.at_event_boundary(self._tail)
        self._client.cut(error_event(error, self._caller.route.api) if speak else b"")

    def _stop(self) -> None:
        self._flowing, self._write_chunk = False, None
        if self._recent:  # a reply that came in one piece has its tail already
            self._tail = bytes(self._recent[-WINDOW:])
        self._client.feed_from(None)
        self._caller.watchdog.watched.discard(self)
        if self._hold_timer:
            self._hold_timer.cancel()
        if self._paused_at and not self.connection.closed:
            self.connection.transport.resume_reading()

    def pause(self) -> None:
        if not self.connection.closed:
            self._paused_at = monotonic()
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        if self._paused_at and not self.connection.closed:
            self._paused_at, self.heard_at = 0.0, monotonic()
            self.connection.transport.resume_reading()

    def client_left(self) -> None:
        self.end(Failure.CLIENT_LEFT)

    def check_time(self, now: float) -> None:
        """Works out which limit applies by now, so that no event has to reset a timer."""
        timeouts = self._caller.timeouts
        if self._paused_at:
            # The silence is the client's doing, so the back end's limits do not apply.
            due, limit = self._paused_at + timeouts.reply, ""
        elif self._has_token:
            due, limit = self.heard_at + timeouts.idle, "idle"
            self._note_progress()
        elif self._caller.stream or self._events:
            due, limit = self.sent_at + timeouts.first_token, "first_token"
            if self._events and now >= self.sent_at + timeouts.commit and now < due:
                self._commit()
        else:
            due, limit = self.sent_at + timeouts.reply, "reply"
        if limit and self._is_orphaned(now):
            self.end(Failure.RESET, "it has stopped listening and sends nothing")
        elif now < due:
            self.check_at = min(due, now + min(timeouts.idle, timeouts.commit, _LONGEST_CHECK_INTERVAL))
        elif limit:
            self.end(Failure.TIMEOUT, f"timeouts.{limit} ({getattr(timeouts, limit):g} s) ran out")
        else:
            self.end(Failure.CLIENT_LEFT)
            self._client.cut(b"")

    def _is_orphaned(self, now: float) -> bool:
        """With nowhere to move it waits on: a draining server may be working on an unstreamed reply."""
        health = self._lease.endpoint.health
        return health.has_stopped(now) and (self.committed or self._caller.has_alternative())

    def _note_progress(self) -> None:
        health = self._lease.endpoint.health
        if self.first_token_at and self.heard_at > health.progress_at:
            health.progressed(self.heard_at)


def _status_failure(status: int) -> Failure:
    return Failure.BUSY if status == 503 else Failure.BAD_GATEWAY if status == 502 else Failure.SERVER_ERROR
