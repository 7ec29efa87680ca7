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
        self.max_body, self.max_buffered = config.limits.max_body, config.limits.max_buffered
        self.largest, self.timeout = min(self.max_body, self.max_buffered), config.timeouts.request


class Body:
    """One request's body, counted from its first byte until `drop`."""

    __slots__ = ("_client", "_counted", "_intake", "check_at", "data")

    def __init__(self, intake: Intake, client: Downstream) -> None:
        self._intake, self._client = intake, client
        self._counted = 0
        self.data = b""

    async def read(self) -> None:
        client = self._client
        if (whole := client.take_whole_body()) is not None:
            self.data = whole
            self._count(len(whole))
        else:
            self.data = await self._receive()
        if (coding := client.headers.get("Content-Encoding")) and self.data:
            await self._decompress(coding.strip().lower())

    def drop(self) -> None:
        self._intake.held -= self._counted
        self._counted, self.data = 0, b""

    async def _receive(self) -> bytes:
        client, intake, pieces = self._client, self._intake, []
        if int(client.headers.get("Content-Length", 0)) > intake.largest:
            raise self._too_large()
        client.invite_body()
        self.check_at = monotonic() + intake.timeout
        intake.watchdog.watched.add(self)
        try:
            while piece := await client.read_piece():
                self._count(len(piece))
                pieces.append(piece)
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise _badly_framed() from None
        finally:
            intake.watchdog.watched.discard(self)
        if client.body_is_broken:
            raise _badly_framed()
        return b"".join(pieces)

    def check_time(self, now: float) -> None:
        message = f"The request was not sent within {self._intake.timeout:g} s."
        self._client.content.set_exception(Refused(408, "request_timeout", message))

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
        self.data = data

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
