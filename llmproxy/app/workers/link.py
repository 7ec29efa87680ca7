"""Carries one-way calls between the dispatcher and a worker, in order.

The calls of one turn of the event loop go out together, as one frame: a length, and a pickled list. Only
these two processes have the socket, so pickle is safe here.
"""

import asyncio
import io
import logging
import pickle
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any, cast

from multidict import CIMultiDict, CIMultiDictProxy

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("!Q")
_MAX_BACKLOG = 16 * 2**20

Handlers = Mapping[str, Callable[..., object]]


def _reduce_headers(headers: CIMultiDictProxy[str]) -> tuple[Any, ...]:
    return CIMultiDict, ([(str.__str__(name), value) for name, value in headers.items()],)


class _Pickler(pickle.Pickler):
    dispatch_table: Mapping[type, Any] = {CIMultiDictProxy: _reduce_headers}


class Link(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.handlers: Handlers = {}  # By the name of the call.
        self.writable = asyncio.Event()  # It is clear while the other process is far behind in reading.
        self.writable.set()
        self.lost = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._unsent: list[tuple[str, tuple[object, ...]]] = []
        self._unread = bytearray()

    @property
    def is_backed_up(self) -> bool:
        return not self.writable.is_set()

    async def connect(self, sock: socket.socket) -> None:
        await self._loop.connect_accepted_socket(lambda: self, sock)

    def send(self, name: str, *arguments: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append((name, arguments))

    async def close(self) -> None:
        """Returns when all that was sent has been written."""
        self._flush()
        self._transport.close()
        await self.lost.wait()

    def _flush(self) -> None:
        calls, self._unsent = self._unsent, []
        if calls and not self._transport.is_closing():
            frame = io.BytesIO()
            try:
                _Pickler(frame, pickle.HIGHEST_PROTOCOL).dump(calls)
            except Exception:
                self._transport.abort()  # Otherwise the lost calls' requests would wait for ever.
                raise
            self._transport.write(_LENGTH.pack(frame.tell()) + frame.getbuffer())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_BACKLOG)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            calls = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            for name, arguments in calls:
                try:
                    self.handlers[name](*arguments)
                except Exception:  # One request's fault must not end the link that all others depend on.
                    log.exception("The call `%s` between the dispatcher and a worker failed", name)

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        self.writable.set()
