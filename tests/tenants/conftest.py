import pytest

from llmproxy.sim.server import SimServer, SimSettings
from tests.admin.conftest import llmproxy, with_admin  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
async def sim():
    """A simulated server of the model `m`, which can stand where a back end does."""
    server = SimServer(SimSettings(model="m", speed=1000))
    server.url = await server.start()
    server.entry = {"url": server.url, "name": "sim"}
    yield server
    await server.close()
