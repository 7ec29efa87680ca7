import aiohttp
import pytest

from llmproxy.admin.server import AdminServer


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
