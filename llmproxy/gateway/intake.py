"""Takes in request bodies within the limits on their size, their total and the time they take."""

import asyncio
from time import monotonic

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from llmproxy.config.schema import Config
from llmproxy.gateway.downstream import Downstream
from llmproxy.gateway.watchdog import Watchdog
from llmproxy.protocol.compression import CODINGS, Decoder, TooLarge
from llmproxy.protocol.errors import Refused, quoted


class Intake:
    """Counts the bytes of all the bodies that are held."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog = watchdog
        self.held = 0
        # One at a time, since what a body inflates to is counted only afterwards.
        self.decoding = asyncio.Lock()

    def configure(self, config: Config) -> None:
        self.max_body = config.limits.max_body
        self.max_buffered = config.limits.max_buffered
        self.largest = min(self.max_body, self.max_buffered)
        self.timeout = config.timeouts.request


class Body:
    """One request's body, counted from its first byte until `drop`."""

    def __init__(self, intake: Intake, client: Downstream) -> None:
        self.data = b""
        self.is_changed = False  # It is no longer the bytes that the client sent.
        self.check_at = 0.0
        self._intake = intake
        self._client = client
        self._counted = 0

    async def read(self) -> None:
        content = self._client.request.content
        if content.is_eof():
            self.data = content.read_nowait()
            self._count(len(self.data))
        else:
            self.data = await self._receive()
        if (coding := self._client.headers.get("Content-Encoding")) and self.data:
            await self._decompress(coding.strip().lower())

    def replace(self, data: bytes) -> None:
        self.data = data
        self.is_changed = True

    def drop(self) -> None:
        self._intake.held -= self._counted
        self._counted = 0
        self.data = b""

    async def _receive(self) -> bytes:
        client, intake = self._client, self._intake
        if int(client.headers.get("Content-Length", 0)) > intake.largest:
            raise self._too_large()
        if client.connection.has_broken_body:
            self._interrupt(_badly_framed())
        client.invite_body()
        self.check_at = monotonic() + intake.timeout
        intake.watchdog.watched.add(self)
        client.connection.on_broken_body = lambda: self._interrupt(_badly_framed())
        pieces = []
        try:
            while piece := await client.request.content.readany():
                self._count(len(piece))
                pieces.append(piece)
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise _badly_framed() from None
        finally:
            client.connection.on_broken_body = None
            intake.watchdog.watched.discard(self)
        return b"".join(pieces)

    def check_time(self, now: float) -> None:
        message = f"The request was not sent within {self._intake.timeout:g} s."
        self._interrupt(Refused(408, "request_timeout", message))

    def postpone(self, seconds: float, now: float) -> None:
        self.check_at += seconds

    def _interrupt(self, error: Refused) -> None:
        """Answers at once and hangs up, since no more of this body is worth waiting for."""
        self._client.hang_up_after_reply = True
        self._client.request.content.set_exception(error)

    async def _decompress(self, coding: str) -> None:
        if coding == "identity":
            return
        if coding not in CODINGS:
            raise Refused(
                415, "unsupported_encoding", f"Use gzip, deflate or no encoding, not {quoted(coding)}."
            )
        decoder = Decoder()
        try:
            async with self._intake.decoding:
                data = await asyncio.to_thread(decoder.decode, self.data, self._intake.largest)
        except TooLarge:
            raise self._too_large() from None
        except ValueError:
            data = None
        if data is None or decoder.unfinished:
            raise Refused(400, "invalid_encoding", f"The request's body is not valid {coding}.")
        self.drop()
        self._count(len(data))
        self.replace(data)

    def _count(self, size: int) -> None:
        self._counted += size
        self._intake.held += size
        if self._counted > self._intake.largest:
            raise self._too_large()
        if self._intake.held > self._intake.max_buffered:
            message = "The proxy holds too many request bodies now (limits.max_buffered)."
            raise Refused(503, "buffers_full", message, retry_after=1)

    def _too_large(self) -> Refused:
        limit = "max_body" if self._intake.largest == self._intake.max_body else "max_buffered"
        message = f"The request's body is larger than {self._intake.largest} bytes (limits.{limit})."
        return Refused(413, "body_too_large", message)


def _badly_framed() -> Refused:
    return Refused(400, "invalid_http", "The request's body is not framed correctly.")
