"""A parser process, which runs one job at a time, and the proxy's end of the socket that leads to it.

It needs nothing but that socket. `multiprocessing` would need semaphores, and so room in /dev/shm.
"""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_LENGTH_SIZE = 8
_START_TIMEOUT = 30.0


class Parser:
    """One parser process. If it cannot start or has died, its methods raise OSError. Close it then."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                # It imports from exactly where we do.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # A signal to our process group starts the proxy's drain, during which it is still needed.
                start_new_session=True,
            )
        except OSError:
            self._socket.close()
            raise
        finally:
            theirs.close()

    async def until_ready(self) -> None:
        async with asyncio.timeout(_START_TIMEOUT):
            await self._receive()

    async def run(self, job: Callable[[], object]) -> tuple[Any, Exception | None]:
        """Gives what the job returned, or what it raised."""
        for piece in _message(job):
            await asyncio.get_running_loop().sock_sendall(self._socket, piece)
        result, error = pickle.loads(await self._receive())
        return result, error

    def kill(self) -> None:
        """A job that is under way then fails as if the process had died."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._socket.close()
        # A large process takes a while to go, and `subprocess` then reaps it when it starts the next.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.01)

    async def _receive(self) -> bytearray:
        return await self._read(int.from_bytes(await self._read(_LENGTH_SIZE)))

    async def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionError("the parser process has ended")
            rest = rest[count:]
        return data


def _message(value: object) -> list[bytes]:
    """Gives a length and a pickle, in pieces. A large body is a piece of its own, and so is not copied."""
    pieces: list[bytes] = []
    pickle.dump(value, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
    return [sum(map(len, pieces)).to_bytes(_LENGTH_SIZE), *pieces]


def _outcome(job: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return job(), None
    except Exception as error:
        error.add_note("".join(traceback.format_tb(error.__traceback__)))  # A pickle has no traceback.
        return None, error.with_traceback(None)


def _serve() -> None:
    """Ends when the proxy does, since its end of the socket then closes."""
    with (
        suppress(ConnectionError, EOFError, pickle.UnpicklingError),
        socket.socket(fileno=0) as proxy,
        proxy.makefile("rwb") as stream,
    ):
        stream.writelines(_message("ready"))
        stream.flush()
        while stream.read(_LENGTH_SIZE):
            stream.writelines(_message(_outcome(pickle.load(stream))))
            stream.flush()


if __name__ == "__main__":
    _serve()
