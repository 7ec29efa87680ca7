import pytest

from tests.admin.conftest import llmproxy, with_admin
from tests.resume.conftest import sim
from tests.split.rig import member, prefill, split_pool
from tests.support.backend import answer

__all__ = ["llmproxy", "sim", "with_admin"]


@pytest.fixture
async def pair(backend, proxy):
    """Gives a proxy, its one prefill server `p` and its one decode server `d`."""

    async def start(on_prefill=prefill, on_decode=answer, split=None, pool=None, **config):
        p = await backend("p", script=on_prefill)
        d = await backend("d", script=on_decode)
        default = split_pool(member(p, "prefill"), member(d, "decode"), pool=pool, **(split or {}))
        return await proxy(pools={"default": default}, **config), p, d

    return start
