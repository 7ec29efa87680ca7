import aiohttp
import pytest

from llmproxy.sim.server import SimServer, SimSettings
from tests.gateway.wire import IN_ORDER
from tests.resume.streams import Relay

# Nobody is ejected, so that each stream meets the same fleet.
FORGIVING = {"scheduler": IN_ORDER, "ejection": {"failures": 1_000_000}}


@pytest.fixture
async def sim():
    """`await sim(speed=...)` starts a simulated server of the model `m`. Its `entry` goes into a pool."""
    started = []

    async def start(name="sim", **settings):
        server = SimServer(SimSettings(**{"model": "m", "speed": 1000, **settings}))
        server.url = await server.start()
        server.entry = {"url": server.url, "name": name}
        started.append(server)
        return server

    yield start
    for server in started:
        await server.close()


@pytest.fixture
async def cutting(sim, backend, proxy):
    """Gives a proxy and a relay. Three back ends play that relay, so any of them cuts as a request asks."""
    async with aiohttp.ClientSession() as http:

        async def start(*, engine=None, pool=None, **config):
            relay = Relay(http, (await sim(**(engine or {}))).url)
            relay.backends = [await backend(name, script=relay) for name in "abc"]
            return await proxy(*relay.backends, pool=FORGIVING | (pool or {}), **config), relay

        yield start
