import re

import aiohttp
import pytest

from tests.admin.conftest import llmproxy, with_admin  # noqa: F401
from tests.storage.admin_calls import ADMIN, ADMIN_KEY
from tests.support.proxy import pool_of, write_config
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
async def gateway(with_admin, folder):  # noqa: F811
    """A proxy in this process, on `folder`, whose `admin` sends the admin key."""

    async def start(*backends, data_dir=folder, **config):
        running = await with_admin(*backends, admin={"key": ADMIN_KEY}, data_dir=str(data_dir), **config)
        running.admin.headers.update(ADMIN)
        return running

    return start


@pytest.fixture
async def process(serve, folder, tmp_path):
    """The same as a real process."""
    sessions = []

    async def start(*backends, flags=(), spawn=None, **config):
        config.setdefault("pools", {"default": pool_of(*backends)})
        path = write_config(tmp_path / "process.yaml", **config)
        admin = ("--admin", "127.0.0.1:0", "--admin-key", ADMIN_KEY)
        running = await serve("--config", path, "--data-dir", folder, *admin, *flags, **spawn or {})
        running.admin = aiohttp.ClientSession(re.search(r"admin API at (\S+)", running.log)[1], headers=ADMIN)
        sessions.append(running.admin)
        return running

    yield start
    for session in sessions:
        await session.close()
