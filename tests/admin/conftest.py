import asyncio

import aiohttp
import pytest

from llmproxy.admin.server import AdminServer
from llmproxy.cli import main
from tests.support.backend import event
from tests.support.proxy import pool_of
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
async def with_admin(proxy):
    """As `proxy`, and the result's `admin` is a client of its admin listener at `admin_url`."""
    sessions = []

    async def start(*backends, admin=None, **config):
        running = await proxy(*backends, admin={"listen": "127.0.0.1:0", **(admin or {})}, **config)
        running.admin_server = next(s for s in running.proxy.services if isinstance(s, AdminServer))
        running.admin_url = running.admin_server.url
        running.admin = aiohttp.ClientSession(running.admin_url)
        sessions.append(running.admin)
        return running

    yield start
    for session in sessions:
        await session.close()


@pytest.fixture
async def send():
    """`send(running, count)` starts requests that are not expected to end."""
    tasks = []
    yield lambda running, count=1, **options: tasks.extend(
        asyncio.create_task(running.chat(**options)) for _ in range(count)
    )
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
async def cut_fallback(with_admin, backend):
    """A proxy whose request `r` fell back to the model `small`, and was then cut beyond resuming."""

    async def cut(received):
        await received.start_stream()
        await received.send(event())
        received.close()

    main = await backend("main", script=lambda received: received.reply(status=502))
    spare = await backend("spare", script=cut, models=["small"])
    running = await with_admin(
        pools={"default": pool_of(main), "spare": pool_of(spare)},
        models={"m": {"pool": "default", "fallbacks": [{"name": "small", "pool": "spare"}]}},
    )
    with pytest.raises(aiohttp.ClientPayloadError):
        await running.chat(stream=True, n=2, headers={"X-Request-Id": "r"})
    return running


@pytest.fixture
def llmproxy(capsys, monkeypatch):
    for name in ("LLMPROXY_ADMIN", "LLMPROXY_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)

    async def run(*arguments):
        code = await asyncio.to_thread(main, arguments)
        return code, "".join(capsys.readouterr())

    return run
