import uvloop
from hypothesis import settings

pytest_plugins = ["tests.support.backend", "tests.support.proxy"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    """The relay writes straight to transports, so it is tested on the loop that it runs on."""
    return {"uvloop": uvloop.new_event_loop}
