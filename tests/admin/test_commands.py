import asyncio
import re
import socket
import subprocess
import sys

import pytest

from llmproxy.cli import main


@pytest.fixture
def llmproxy(capsys, monkeypatch):
    for name in ("LLMPROXY_ADMIN", "LLMPROXY_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)

    async def run(*arguments):
        code = await asyncio.to_thread(main, arguments)
        return code, "".join(capsys.readouterr())

    return run


async def test_status_drain_and_restore(with_admin, backend, llmproxy, monkeypatch):
    a, b = await backend("a", models=["m\x1b[2J"]), await backend("b")
    running = await with_admin(a, b, admin={"key": "k"})
    monkeypatch.setenv("LLMPROXY_ADMIN", running.admin_url.removeprefix("http://"))
    monkeypatch.setenv("LLMPROXY_ADMIN_KEY", "k")
    assert await llmproxy("drain", "a") == (0, "a is draining, with 0 in flight.\n")
    _, status = await llmproxy("status")
    assert re.search(r"default +1/2 ", status) and re.search(r"default +b +ready +0 +0 +0%", status)
    assert "draining (held by operator)" in status and "\x1b" not in status
    assert await llmproxy("restore", "a", "--pool", "default") == (0, "a is ready.\n")


async def test_explain_prints_filters_and_scores(with_admin, backend, llmproxy):
    scheduler = {
        "filters": [{"type": "tests.admin.plugins:AllBut", "name": "b"}],
        "scorers": [{"type": "least-requests", "weight": 2}, "tests.admin.plugins:Broken"],
    }
    running = await with_admin(await backend("a"), await backend("b"), pool={"scheduler": scheduler})
    await running.chat(headers={"X-Request-Id": "r/1#"})
    code, text = await llmproxy("explain", "r/1#", "--admin", running.admin_url)
    assert code == 0 and "least-requests x2" in text
    assert re.search(r"\na +1\.000 +failed: ZeroDivisionError +2\.000 +chosen", text)
    assert re.search(r"\nb .* removed by tests.admin.plugins:AllBut", text)


async def test_each_mistake_gets_its_own_advice(with_admin, backend, llmproxy):
    running = await with_admin(await backend(), admin={"key": "k"})
    admin = ("--admin", running.admin_url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for arguments, advice in (
            (("status", *admin), "needs the admin key"),
            (("status", *admin, "--admin-key", "x"), "did not accept the admin key"),
            (("explain", "gone", *admin, "--admin-key", "k"), "is not among this proxy's last"),
            (("drain", "x", *admin, "--admin-key", "k"), "There is no endpoint 'x'"),
            (("status", "--admin", running.url), "is not an admin listener"),
            (("status", "--admin", "nonsense"), "write HOST:PORT"),
            (("status", "--admin", str(closed.getsockname()[1])), "running with --admin?"),
        ):
            code, text = await llmproxy(*arguments)
            assert code == 1 and advice in text


def test_the_command_line_loads_no_http_library_until_it_needs_one():
    code = "import sys, llmproxy.cli; assert not {'httpx', 'aiohttp', 'opentelemetry'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
