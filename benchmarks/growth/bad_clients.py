"""The peak memory of all the proxy's processes, under clients that send too much or never finish."""

import asyncio
import gzip
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.growth.load import chat_bodies, connect, request_head
from benchmarks.growth.rig import KEY, LARGE_FLEET, Figure, Rig
from benchmarks.processes import HOST, Program
from llmproxy.protocol.json_size import MAX_VALUES

_MIB = 2**20
_CONNECTIONS = 200
_MAX_BUFFERED = 128 * _MIB
_SEND_SECONDS = 2
_SETTLE_SECONDS = 1

Clients = Callable[[Rig, str], Awaitable[None]]


async def measure(rig: Rig, seconds: float) -> list[Figure]:
    endpoints = await rig.back_end(LARGE_FLEET)  # A large fleet has a large metrics page.
    cases: list[tuple[str, Clients, int]] = [
        ("unfinished heads of 2 MB", _unfinished_heads, 300),
        ("unfinished heads just within the limit", _unfinished_small_heads, 300),
        ("endless trailers", _endless_trailers, 300),
        ("metrics pages that are never read", _unread_metrics, 300),
        ("gzip of 15 million {}", _inflating_body, 600),
        # Each of the two parse workers may take 600 MiB.
        ("4 gzips of 45 MB, just within the limit on values", _bodies_at_the_limit, 1500),
        ("hang-ups after bodies of 8 MB", _hang_ups, 600),
    ]
    figures = []
    for what, clients, target in cases:
        proxy = await rig.proxy(endpoints, limits={"max_buffered": _MAX_BUFFERED})
        await clients(rig, proxy.url)
        await asyncio.sleep(_SETTLE_SECONDS)
        await (await connect(rig, proxy.url)).post(next(chat_bodies(1000)))  # It must still serve.
        figures.append(Figure(what, _peak_mib(proxy.program), "MiB", target))
        proxy.program.kill()
    return figures


def _peak_mib(program: Program) -> float:
    """Adds up the kernel's record of each process's peak, which no sampling could miss."""
    statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in program.family())
    return sum(int(peak) for status in statuses for peak in re.findall(r"VmHWM:\s+(\d+)", status)) / 1024


async def _send(rig: Rig, url: str, *pieces: bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Sends as much as the proxy takes, and leaves the connection open."""
    reader, writer = await asyncio.open_connection(HOST, urlsplit(url).port)
    rig.callback(writer.transport.abort)
    writer.transport.set_write_buffer_limits(0)
    with suppress(ConnectionError, TimeoutError):
        async with asyncio.timeout(_SEND_SECONDS):
            for piece in pieces:
                if not writer.is_closing():
                    writer.write(piece)
                    await writer.drain()
    return reader, writer


async def _send_on_many(rig: Rig, url: str, *pieces: bytes) -> None:
    await asyncio.gather(*(_send(rig, url, *pieces) for _ in range(_CONNECTIONS * rig.scale)))


def _fields(count: int) -> list[bytes]:
    return [b"X-%d: %b\r\n" % (number, b"x" * 16_000) for number in range(count)]


async def _unfinished_heads(rig: Rig, url: str) -> None:
    await _send_on_many(rig, url, b"GET /health HTTP/1.1\r\n", *_fields(126))


async def _unfinished_small_heads(rig: Rig, url: str) -> None:
    await _send_on_many(rig, url, b"GET /health HTTP/1.1\r\n", *_fields(8))


async def _endless_trailers(rig: Rig, url: str) -> None:
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    await _send_on_many(rig, url, f"{head}Transfer-Encoding: chunked\r\n\r\n0\r\n".encode(), *_fields(126))


async def _unread_metrics(rig: Rig, url: str) -> None:
    await _send_on_many(rig, url, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1000)
    await asyncio.sleep(5)  # The pages must first fill the kernel's buffers.


async def _inflating_body(rig: Rig, url: str) -> None:
    await _send_zipped(rig, url, b'{"messages":[%b{}]}' % (b"{}," * 15_000_000))


async def _bodies_at_the_limit(rig: Rig, url: str) -> None:
    body = b'{"messages":[%b{}]}' % (b'"some word",' * (MAX_VALUES - 100_000))
    await asyncio.gather(*(_send_zipped(rig, url, body) for _ in range(4)))


async def _send_zipped(rig: Rig, url: str, text: bytes) -> None:
    body = gzip.compress(text, 1)
    reader, _ = await _send(rig, url, request_head(len(body), b"Content-Encoding: gzip\r\n"), body)
    await reader.readline()


async def _hang_ups(rig: Rig, url: str) -> None:
    """These bodies come faster than they can be parsed."""
    body = b'{"messages":[%b""]}' % (b'"word",' * (8 * _MIB // 7))
    for _ in range(_CONNECTIONS):
        _, writer = await _send(rig, url, request_head(len(body)), body)
        await asyncio.sleep(0.005)
        writer.close()
