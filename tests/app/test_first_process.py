"""As a container's first process, the proxy inherits the orphans that activators leave."""

import asyncio
import re
import sys

import psutil
import pytest

from tests.support.proxy import Client, pool_of, write_config
from tests.support.waiting import eventually

# A subreaper inherits orphans as PID 1 does, and unlike a PID namespace it takes no privilege.
AS_FIRST_PROCESS = """
import ctypes, sys
PR_SET_CHILD_SUBREAPER = 36
assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
from llmproxy.app import process
process.is_first_process = lambda: True
from llmproxy.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("workers", [1, 2])
async def test_orphans_are_reaped_and_a_commands_status_and_sigterm_still_arrive(backend, tmp_path, workers):
    up = ["sh", "-c", "sleep 0.2 > /dev/null 2>&1 & echo $! > orphan; exit 3"]
    plugin = {"type": "scale-from-zero", "activator": {"type": "command", "up": up, "down": ["true"]}}
    pools = {"default": pool_of(await backend(health=503), pre_schedule=plugin)}
    path = write_config(tmp_path / "llmproxy.yaml", pools=pools, timeouts={"grace": 0})
    command = [sys.executable, "-c", AS_FIRST_PROCESS, "serve", "--config", path, "--workers", str(workers)]
    with (log := tmp_path / "log").open("w") as output:
        process = await asyncio.create_subprocess_exec(*command, stderr=output)
    try:
        found = await eventually(lambda: re.search(r"Listening on (\S+)", log.read_text()), timeout=60)
        client = Client(found[1])
        async with client.http:
            assert "ended with status 3" in await (await client.chat()).text()
        orphan = int((tmp_path / "orphan").read_text())
        await eventually(lambda: not psutil.pid_exists(orphan))
    finally:
        process.terminate()
        assert await process.wait() == 0
