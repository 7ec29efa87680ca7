import asyncio
import re
import sys
from types import SimpleNamespace

import aiohttp
import pytest

from tests.support.waiting import eventually


@pytest.fixture
async def demo(tmp_path):
    """`llmproxy demo`, on free ports. `get` reads JSON from a URL."""
    output = tmp_path / "demo.log"
    command = [sys.executable, "-m", "llmproxy", "demo", "--port", "0", "--admin", "127.0.0.1:0"]
    with output.open("w") as file:
        process = await asyncio.create_subprocess_exec(*command, stdout=file, stderr=file)

    def printed():
        assert process.returncode is None, output.read_text()
        return re.search(r"(?s)at (\S+)/v1.*?Dashboard: (\S+)/\n", output.read_text())

    async def get(url, **params):
        return await (await http.get(url, params=params)).json()

    try:
        url, admin_url = (await eventually(printed, timeout=60)).groups()
        async with aiohttp.ClientSession() as http:
            yield SimpleNamespace(
                url=url, admin_url=admin_url, http=http, get=get, process=process, output=output
            )
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
