"""A command whose reader has left, as in `llmproxy explain ID | head`, ends without a word."""

import asyncio
import os
import sys

import pytest

from tests.admin.conftest import with_admin  # noqa: F401


@pytest.mark.parametrize(
    ("command", "is_buffered"),
    [("explain r", True), ("explain r", False), ("status", True), ("--help", True)],
)
async def test_a_closed_pipe_ends_a_command_quietly(with_admin, backend, command, is_buffered):  # noqa: F811
    running = await with_admin(await backend())
    await running.chat(headers={"X-Request-Id": "r"})
    env = {
        **os.environ,
        "LLMPROXY_ADMIN": running.admin_url.removeprefix("http://"),
        "PYTHONUNBUFFERED": "" if is_buffered else "1",
    }
    reader, writer = os.pipe()
    os.close(reader)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "llmproxy",
        *command.split(),
        stdout=writer,
        stderr=asyncio.subprocess.PIPE,
        env=env,
    )
    os.close(writer)
    _, errors = await process.communicate()
    assert (process.returncode, errors) == (141, b"")
