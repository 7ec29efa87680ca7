"""Follows each recipe of docs/recipes.md in a real shell, against simulated servers.

Only the addresses are replaced. A `yaml` block is the config, an `sh` block is run, and a `text` block is
what the commands before it must print, give or take the numbers.
"""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from pathlib import Path

import aiohttp
import pytest
import yaml
from aiohttp import web

from tests.support.programs import free_port, require, unavailable
from tests.support.proxy import Client
from tests.support.waiting import eventually

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text("utf-8")
INTRODUCTION, *_SECTIONS = PAGE.split("\n## ")
RECIPES = {section.partition("\n")[0]: section for section in _SECTIONS}
# A recipe joins a host and a port in the shell, so the servers must differ in their host alone.
HOSTS = {"gpu-1": "127.0.0.11", "gpu-2": "127.0.0.12", "gpu-3": "127.0.0.13"}
END_OF_OUTPUT = b"(end of output)\n"


def blocks(text):
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def pattern_of(shown):
    """Any number or duration stands for any other, and `...` stands for any lines."""
    lines = []
    for line in shown.splitlines():
        pieces = re.split(r"\d[\d.,hm]*(?:\s?m?s\b)?", " ".join(line.split()))
        lines.append(
            r"(.*\n)*" if line == "..." else r"\d[\d.,hm]*( ?m?s)?".join(map(re.escape, pieces)) + "\n"
        )
    return "".join(lines)


class Reader:
    """Someone who works through one recipe, block by block."""

    def __init__(self, title, folder, cleanup):
        self.remaining = blocks(RECIPES[title])
        self.folder = folder
        self.cleanup = cleanup
        self.port = free_port()
        self.proxy = Client(f"http://127.0.0.1:{free_port()}")
        self.admin = f"127.0.0.1:{free_port()}"
        self.config = {}
        self.servers = {}
        cleanup.push_async_callback(self.proxy.http.close)

    def localized(self, text):
        text = text.replace("http://127.0.0.1:8080", self.proxy.url).replace("127.0.0.1:8081", self.admin)
        return re.sub(r"gpu-\d", lambda name: HOSTS[name[0]], text).replace(":8000", f":{self.port}")

    async def spawn(self, *command, **options):
        process = await asyncio.create_subprocess_exec(*command, start_new_session=True, **options)
        self.cleanup.push_async_callback(end_with_its_children, process)
        return process

    async def open_shell(self):
        environ = {
            **{name: value for name, value in os.environ.items() if not name.startswith("LLMPROXY_")},
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LLMPROXY_PORT": str(self.proxy.port),
            "LLMPROXY_ADMIN": self.admin,
            "LLMPROXY_LOG_FORMAT": "json",
            "no_proxy": "*",
        }
        pipe = asyncio.subprocess.PIPE
        self.shell = await self.spawn("bash", "-e", stdin=pipe, stdout=pipe, cwd=self.folder, env=environ)

    async def launch_server(self, address, *flags):
        command = [sys.executable, "-m", "llmproxy", "sim", "--host", address, "--port", str(self.port)]
        self.servers[address] = await self.spawn(*command, "--model", "llama", *flags)

    async def start_servers(self, *names, flags=()):
        for name in names:
            await self.launch_server(HOSTS[name], *flags)
        for name in names:
            await self.until_healthy(f"http://{HOSTS[name]}:{self.port}")

    async def until_healthy(self, url):
        async def is_healthy():
            with suppress(aiohttp.ClientConnectionError):
                async with aiohttp.request("GET", f"{url}/health") as reply:
                    return reply.status == 200

        await eventually(is_healthy, timeout=60, what=f"{url} is healthy")

    async def run(self, commands):
        (self.folder / "commands.sh").write_text(commands)
        self.shell.stdin.write(b". ./commands.sh < /dev/null\necho '%s'\n" % END_OF_OUTPUT.strip())
        output = await asyncio.wait_for(self.shell.stdout.readuntil(END_OF_OUTPUT), 60)
        return output.removesuffix(END_OF_OUTPUT).decode()

    def take(self, language):
        found, text = self.remaining.pop(0)
        assert found == language
        return text

    def save_config(self):
        """A later block replaces the top-level keys that it has."""
        self.config |= yaml.safe_load(self.localized(self.take("yaml")))
        (self.folder / "llmproxy.yaml").write_text(json.dumps(self.config))

    async def start_proxy(self):
        self.save_config()
        ((_, command),) = blocks(INTRODUCTION)
        await self.run(self.localized(command))
        await self.until_healthy(self.proxy.url)

    async def run_next(self):
        """Runs the next commands, and checks their output against the page."""
        output = await self.run(self.localized(self.take("sh")))
        print(output)  # With -s, this gives fresh outputs for the page.
        for name, address in HOSTS.items():
            output = output.replace(f"{address}:{self.port}", f"{name}:8000")
        output = "".join(" ".join(line.split()) + "\n" for line in output.splitlines())
        shown = self.take("text") if self.remaining and self.remaining[0][0] == "text" else ""
        assert re.fullmatch(pattern_of(shown), output), output
        return output

    def access_log(self):
        lines = (self.folder / "llmproxy.log").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["level"] == "access"]


async def end_with_its_children(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()


@pytest.fixture
async def follow(tmp_path):
    for program in ("bash", "curl", "openssl"):
        require(program)
    try:
        socket.create_server((HOSTS["gpu-1"], 0)).close()
    except OSError:
        unavailable("this machine has only one loopback address")
    readers = []

    async def begin(title):
        readers.append(reader := Reader(title, tmp_path, cleanup))
        await reader.open_shell()
        return reader

    async with AsyncExitStack() as cleanup:
        yield begin
    assert [reader.remaining for reader in readers] == [[]], "the test has not followed the whole recipe"


def test_every_recipe_is_followed():
    assert set(re.findall(r'await follow\("(.+)"\)', Path(__file__).read_text())) == set(RECIPES)


async def test_a_coding_agent_finds_its_prompt_cached(follow):
    reader = await follow("Coding agents")
    await reader.start_servers("gpu-1", "gpu-2")
    await reader.start_proxy()
    await reader.run_next()
    cached, prompt = map(int, re.findall(r"\d+", (await reader.run_next()).replace(",", "")))
    assert cached > 0.9 * prompt


async def test_chat_passes_a_batch_job(follow):
    reader = await follow("Chat beside batch jobs")
    await reader.start_servers("gpu-1", "gpu-2", flags=("--max-num-seqs", "4"))
    await reader.run_next()
    await reader.start_proxy()
    await reader.run_next()

    async def first_burst_is_over():
        return await reader.proxy.metric("llmproxy_held_requests", reason="fairness") >= 70

    await eventually(first_burst_is_over, timeout=60)
    assert "Outcome 200\n" in await reader.run_next()
    chat = await eventually(lambda: [each for each in reader.access_log() if each["id"] == "my-chat"])
    chat_arrived, chat_ended = span_of(chat[0])

    def chat_passed_many():
        """Without holding, it could pass only those that ran beside it or stood in a longer queue."""
        spans = map(span_of, reader.access_log())
        return sum(arrived < chat_arrived and ended > chat_ended for arrived, ended in spans) >= 40

    await eventually(chat_passed_many, timeout=30)
    assert {each["status"] for each in reader.access_log()} == {200}


async def test_a_nightly_job_gets_its_results(follow):
    reader = await follow("A nightly job")
    await reader.start_servers("gpu-1", "gpu-2")
    await reader.start_proxy()
    await reader.run_next()


def span_of(entry):
    ended = datetime.fromisoformat(entry["time"]).timestamp()
    return ended - entry["duration_s"], ended


async def test_a_rolling_restart_disturbs_no_request(follow, aiohttp_server):
    reader = await follow("A rolling restart")
    await reader.start_servers("gpu-1", "gpu-2")
    await reader.start_proxy()
    restarted = []

    async def restart(request):
        address = request.match_info["address"]
        await end_with_its_children(reader.servers[address])
        await reader.launch_server(address)
        restarted.append(address)
        return web.Response()

    supervisor = web.Application()
    supervisor.router.add_post("/{address}", restart)
    await reader.run(f'ssh() {{ curl -sf -X POST "{(await aiohttp_server(supervisor)).make_url("/")}$1"; }}')
    is_done = False

    async def chat_until_done():
        while not is_done:
            reply = await reader.proxy.open_chat(model="llama", stream=True, max_tokens=400)
            assert (await reply.read()).endswith(b"data: [DONE]\n\n")

    async with asyncio.TaskGroup() as users:
        for _ in range(6):
            users.create_task(chat_until_done())
        await reader.proxy.until_metric("llmproxy_in_flight_requests", 6)
        await reader.run_next()
        is_done = True
    assert restarted == [HOSTS["gpu-1"], HOSTS["gpu-2"]]
    # The proxy would hide a server that was killed under its requests, but it would count them here.
    for counter in ("llmproxy_resumes_total", "llmproxy_retries_total", "llmproxy_errors_total"):
        assert await reader.proxy.metric(counter) == 0, counter
    await reader.proxy.until_metric("llmproxy_ready_endpoints", 2)


async def test_a_canary_gets_its_share_until_it_is_rolled_back(follow):
    reader = await follow("A canary")
    await reader.start_servers("gpu-1", "gpu-2")
    await reader.start_servers("gpu-3", flags=("--model", "llama-v2"))
    await reader.start_proxy()
    stable, canary = (int(line.split()[0]) for line in (await reader.run_next()).splitlines())
    assert stable + canary == 50
    assert 1 <= canary <= 12
    assert (await reader.run_next()).endswith(f'status="200"}} {canary}.0\n')
    assert (await reader.proxy.chat(model="llama-v2")).status == 404
    reader.save_config()
    await reader.proxy.until_metric("llmproxy_config_reloads_total", 1, result="applied")
    assert await reader.run_next() == "50 X-LLMProxy-Model: llama\n"


async def test_a_team_is_refused_once_its_budget_is_spent(follow):
    reader = await follow("Team budgets")
    await reader.start_servers("gpu-1", "gpu-2")
    await reader.run_next()
    await reader.start_proxy()
    assert (await reader.run_next()).startswith("200\n200\n200\n429\n")
    _, research, trial = (line.split(",") for line in (await reader.run_next()).splitlines())
    assert (research[2], research[5]) == ("1", "100")
    assert (trial[2], trial[5]) == ("2", "200")
