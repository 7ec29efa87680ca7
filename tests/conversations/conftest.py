import pytest

from tests.conversations.talk import ON, Caller, engine
from tests.resume.conftest import cutting, sim  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401
from tests.support.workers import with_workers  # noqa: F401


@pytest.fixture
async def keeping(backend, proxy):
    """Gives a client of a proxy that keeps responses, and the one engine behind it."""

    async def start(key="", responses=None, script=engine, **config):
        server = await backend(script=script)
        return Caller(await proxy(server, responses=ON | (responses or {}), **config), key), server

    return start
