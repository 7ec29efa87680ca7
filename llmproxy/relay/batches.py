"""Serves the routes of files and batch jobs. It streams their content, and the dispatcher does the rest."""

import asyncio
import secrets
from collections.abc import Sequence

import orjson
from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from llmproxy.contract import Refuse
from llmproxy.protocol.batch_calls import (
    PIECE,
    Address,
    ApiCall,
    BatchAnswer,
    BatchQuestion,
    Discard,
    Extent,
    Read,
    Write,
)
from llmproxy.protocol.batch_lines import lines_of_message_batch
from llmproxy.protocol.errors import Refused
from llmproxy.relay.downstream import Downstream
from llmproxy.relay.headers import date_line
from llmproxy.relay.intake import Body
from llmproxy.relay.resources import Resources

_MAX_JSON = 2**16
_MAX_FIELDS = 16
_MAX_FIELD = 512
_MAX_TRANSFERS = 64  # of one key
_FORM_ALLOWANCE = 4096  # A form is up to this much larger than its file.


class BatchRequest:
    def __init__(self, resources: Resources, client: Downstream, address: Address, key_name: str) -> None:
        self._resources = resources
        self._client = client
        self._address = address
        self._key_name = key_name
        self._upload: Extent | None = None

    async def serve(self) -> None:
        """Raises `Refused`."""
        transfers, address = self._resources.transfers, self._address
        is_creation = self._client.method == "POST" and not address.id
        is_transfer = is_creation or address.action in ("content", "results")
        if is_transfer and transfers[self._key_name] >= _MAX_TRANSFERS:
            message = f"A key may send or fetch {_MAX_TRANSFERS} files at once."
            raise Refused(429, "too_many_transfers", message, retry_after=1)
        transfers[self._key_name] += is_transfer
        try:
            answer = await self._call(await self._receive() if is_creation else b"")
            if isinstance(answer, bytes):
                self._client.send(200, "application/json", answer)
            else:
                await self._send_file(answer)
        finally:
            transfers[self._key_name] -= is_transfer
            if self._upload:
                self._resources.tasks.start(self._discard(self._upload))

    async def _call(self, body: bytes) -> BatchAnswer:
        upload, self._upload = self._upload, None  # From here on it is the dispatcher's to keep or discard.
        return await self._ask(
            ApiCall(self._client.method, self._address, self._client.query[1:], body, upload)
        )

    async def _receive(self) -> bytes:
        if self._address.collection == "files":
            return await self._receive_form()
        body = Body(self._resources.intake, self._client, self._key_name)
        try:
            await body.read()
            if self._address.collection == "batches":
                if len(body.data) > _MAX_JSON:
                    raise Refused(413, "body_too_large", f"The body is larger than {_MAX_JSON} bytes.")
                return body.data
            body.replace(await self._resources.parsers.run(self._key_name, lines_of_message_batch, body.data))
            for start in range(0, len(body.data), PIECE):
                await self._write(body.data[start : start + PIECE], len(body.data))
            return b"{}"
        finally:
            body.drop()

    async def _receive_form(self) -> bytes:
        client, fields = self._client, dict[str, str]()
        if client.request.content_type != "multipart/form-data" or "Content-Encoding" in client.headers:
            raise _bad_form()
        announced = (client.request.content_length or 0) - _FORM_ALLOWANCE
        await self._write(b"", announced)  # What cannot fit is refused before it is sent.
        client.invite_body()
        try:
            async with asyncio.timeout(self._resources.intake.timeout) as deadline:
                form = await client.request.multipart()
                for _ in range(_MAX_FIELDS):
                    if not isinstance(part := await form.next(), BodyPartReader):
                        break
                    if part.name == "file" and "filename" not in fields:
                        fields["filename"] = _printable(part.filename or "file")
                        await self._receive_file(part, announced, deadline)
                    elif part.name in ("purpose", "expires_after[seconds]"):
                        fields[part.name] = await _read_field(part)
        except TimeoutError:
            raise Refused(408, "request_timeout", "The upload has stalled.") from None
        except (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError):
            raise _bad_form() from None  # aiohttp raises each of these for some malformed form.
        if part is not None or "filename" not in fields:
            raise _bad_form()
        return orjson.dumps(fields)

    async def _receive_file(self, part: BodyPartReader, announced: int, deadline: asyncio.Timeout) -> None:
        unsent = bytearray()
        while not part.at_eof():
            unsent += await part.read_chunk(PIECE)
            while len(unsent) >= PIECE or (unsent and part.at_eof()):
                await self._write(bytes(unsent[:PIECE]), announced)
                del unsent[:PIECE]
                deadline.reschedule(asyncio.get_running_loop().time() + self._resources.intake.timeout)

    async def _write(self, data: bytes, announced: int) -> None:
        so_far = self._upload or Extent(secrets.token_hex(12), 0)
        self._upload = Extent(so_far.name, so_far.size + len(data))
        await self._ask(Write(so_far, data, announced))

    async def _discard(self, upload: Extent) -> None:
        await self._resources.dispatcher.batches(self._client.headers, Discard(upload))

    async def _send_file(self, extents: Sequence[Extent]) -> None:
        client = self._client
        lines = b"Content-Type: application/octet-stream\r\n" + date_line()
        client.begin(200, lines, sum(extent.size for extent in extents), b"")
        try:
            for extent in extents:
                for offset in range(0, extent.size, PIECE):
                    await client.connection.writable.wait()
                    piece = await self._ask(Read(extent, offset))
                    assert isinstance(piece, bytes)
                    client.send_piece(piece)
        except BaseException:
            client.cut()
            raise

    async def _ask(self, question: BatchQuestion) -> BatchAnswer:
        answer = await self._resources.dispatcher.batches(self._client.headers, question)
        if isinstance(answer, Refuse):
            raise answer.error()
        return answer


async def _read_field(part: BodyPartReader) -> str:
    value = b""
    while not part.at_eof():
        value += await part.read_chunk()
        if len(value) > _MAX_FIELD:
            raise _bad_form()
    return value.decode(errors="replace")


def _printable(name: str) -> str:
    return name[:_MAX_FIELD].encode(errors="replace").decode()


def _bad_form() -> Refused:
    return Refused(400, "invalid_form", "Send `file` and `purpose` as uncompressed multipart/form-data.")
