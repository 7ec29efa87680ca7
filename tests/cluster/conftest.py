import pytest

from tests.cluster.fleet import Fleet, respond
from tests.support.kubernetes import cluster  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
async def fleet(valkey, backend, proxy):  # noqa: F811
    """A store and three back ends; `await fleet.replica()` adds a proxy."""
    return Fleet(await valkey(), [await backend(name, script=respond) for name in "abc"], proxy)
