"""Takes in request bodies within the limits on their size, their total and the time they take."""

import asyncio

from aiohttp import StreamReader, web
from aiohttp.http_exceptions import HttpProcessingError

from llmproxy.config.schema import Config
from llmproxy.gateway.downstream import Downstream
from llmproxy.protocol.compression import CODINGS, Decoder, TooLarge
from llmproxy.protocol.errors import Refused, quoted


class Intake:
    """Counts the bytes of all the bodies that are held."""

    def __init__(self) -> None:
        self.held = 0
        # One at a time, since what a body inflates to is counted only afterwards.
        self.decoding = asyncio.Lock()


class Body:
    """One request's body, counted from its first byte until `drop`."""

    __slots__ = ("_config", "_counted", "_intake", "_largest", "data")

    def __init__(self, intake: Intake, config: Config) -> None:
        self._intake, self._config = intake, config
        self._largest = min(config.limits.max_body, config.limits.max_buffered)
        self._counted = 0
        self.data = b""

    async def read(self, request: web.BaseRequest, client: Downstream) -> None:
        content, headers = request.content, request.headers
        if content.is_eof():
            self.data = content.read_nowait()
            self._count(len(self.data))
        else:
            if (request.content_length or 0) > self._largest:
                raise self._too_large()
            client.await_body()
            self.data = await self._receive(content)
        if client.body_is_broken:
            raise _badly_framed()
        if (coding := headers.get("Content-Encoding")) and self.data:
            await self._decompress(coding.strip().lower())

    def drop(self) -> None:
        self._intake.held -= self._counted
        self._counted, self.data = 0, b""

    async def _receive(self, content: StreamReader) -> bytes:
        pieces, timeout = [], self._config.timeouts.request
        try:
            async with asyncio.timeout(timeout):
                while piece := await content.readany():
                    self._count(len(piece))
                    pieces.append(piece)
        except TimeoutError:
            raise Refused(408, "request_timeout", f"The request was not sent within {timeout:g} s.") from None
        except (HttpProcessingError, web.RequestPayloadError, ConnectionError):
            raise _badly_framed() from None
        return b"".join(pieces)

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
                data = await asyncio.to_thread(decoder.decode, self.data, self._largest)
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
        if self._counted > self._largest:
            raise self._too_large()
        if self._intake.held > self._config.limits.max_buffered:
            message = "The proxy holds too many request bodies now (limits.max_buffered)."
            raise Refused(503, "buffers_full", message, retry_after=1)

    def _too_large(self) -> Refused:
        limit = "max_body" if self._largest == self._config.limits.max_body else "max_buffered"
        message = f"The request's body is larger than {self._largest} bytes (limits.{limit})."
        return Refused(413, "body_too_large", message)


def _badly_framed() -> Refused:
    return Refused(400, "invalid_http", "The request's body is not framed correctly.")
