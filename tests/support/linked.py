"""Workers that run in the test's own process, behind real links and channels.

With LLMPROXY_TEST_LINKED=1 every in-process proxy has two. So the socket tests run both ways, with their
patches in force, and without the cost of starting processes. `tests/app/test_workers.py` starts real ones.
"""

import asyncio
import os
import socket

import pytest

from llmproxy.app.proxy import Proxy
from llmproxy.app.workers import process
from llmproxy.app.workers.pool import WorkerPool
from llmproxy.app.workers.worker import Worker

IS_ON = os.environ.get("LLMPROXY_TEST_LINKED") == "1"


class _TaskAsProcess:
    pid = os.getpid()

    def __init__(self, link, channel):
        self._task = asyncio.create_task(self._run(link, channel))

    async def _run(self, link, channel):
        with channel:
            worker = self.worker = Worker(channel)
            await worker.link.connect(link)
            try:
                await worker.serve()
            finally:
                await worker.close()

    def kill(self):
        self._task.cancel()

    async def wait(self):
        await asyncio.wait([self._task])
        return 0


async def _spawn(command, descriptors):
    sockets = [socket.socket(fileno=os.dup(descriptor)) for descriptor in descriptors]
    for each in sockets:
        each.setblocking(False)
    return _TaskAsProcess(*sockets)


def _pool_of(proxy, size):
    return WorkerPool(size, proxy.dispatcher, proxy._clock, proxy.recorder.counts.loop_lag)


def relay_of(proxy):
    """Gives the relay of a proxy that has only one."""
    if not IS_ON:
        return proxy.relays.relay
    [worker] = proxy.relays._workers
    return worker._process.worker._relay


@pytest.fixture
def relays(request, monkeypatch):
    """A test that looks inside a relay, or fills its memory, is marked `one_relay`."""
    if IS_ON:
        size = 1 if request.node.get_closest_marker("one_relay") else 2
        monkeypatch.setattr(process, "spawn", _spawn)
        monkeypatch.setattr(Proxy, "_new_relays", lambda proxy, _: _pool_of(proxy, size))
