"""A real Valkey server. Import the `valkey` fixture into a conftest (with `noqa: F401`)."""

import asyncio
import shutil
import signal
import subprocess

import pytest
from redis.asyncio import ConnectionPool, Redis

from tests.support.programs import free_port, require
from tests.support.waiting import eventually


class Valkey:
    """`lines` are those of its config file. `client` always uses the plain port."""

    def __init__(self, folder, lines, password, sentinel):
        self.port, self.folder, self._process = free_port(), folder, None
        self.url = f"redis://127.0.0.1:{self.port}"
        pool = ConnectionPool(host="127.0.0.1", port=self.port, password=password, protocol=2)
        self.client = Redis.from_pool(pool)
        self._flags = ["--sentinel"] if sentinel else ["--save", "", "--repl-diskless-sync-delay", "0"]
        own = [f"port {self.port}", "bind 127.0.0.1", *([f'requirepass "{password}"'] if password else [])]
        folder.mkdir()
        (folder / "valkey.conf").write_text("\n".join([*own, *lines, ""]))

    async def start(self):
        """After `kill`, it comes back on the same port, with only what it was told to SAVE."""
        program = shutil.which("valkey-server") or shutil.which("redis-server") or require("valkey-server")
        with (self.folder / "log").open("w") as log:
            command = [program, self.folder / "valkey.conf", *self._flags]
            self._process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        await self.client.connection_pool.disconnect()
        await eventually(self._listening)
        return self

    async def _listening(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            _, writer = await asyncio.open_connection("127.0.0.1", self.port)
        except OSError:
            return False
        writer.close()
        return True

    @property
    def pid(self):
        return self._process.pid

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    async def names(self, pattern="*"):
        return sorted(key.decode() for key in await self.client.keys(pattern))


@pytest.fixture
async def valkey(tmp_path):
    """`await valkey("maxmemory 1mb", password=..., sentinel=False)` starts one."""
    servers = []

    async def start(*lines, password=None, sentinel=False):
        servers.append(server := Valkey(tmp_path / f"valkey-{len(servers)}", lines, password, sentinel))
        return await server.start()

    yield start
    for server in servers:
        await server.client.aclose()
        server.kill()
