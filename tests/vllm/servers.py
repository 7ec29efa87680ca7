"""Starts real vLLM servers from an installation that `rig/install` made."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import aiohttp
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import free_port

RIG = Path(__file__).parent / "rig"
MODEL = "m"
START_TIMEOUT = 180
# These hold for all servers, since vLLM may read them as it is imported.
COMMON_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(RIG / "plugin"),
}
DEFAULT_ENV = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "DRY_STEP_MS": "3"}
PARSERS = ("--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")


def free_ports(count):
    """Gives the first of that many in a row."""
    while True:
        first = free_port()
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as sockets:
            for port in range(first, first + count):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


class Server:
    """A running `vllm serve`. Like a scripted back end, it has an `entry` to go into a pool."""

    def __init__(self, name, port, pid, log_path):
        self.name, self.port, self.pid, self._log_path = name, port, pid, log_path
        self.url = f"http://127.0.0.1:{port}"
        self.entry = {"url": self.url, "name": name}

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def alive(self):
        return psutil.pid_exists(self.pid)

    @property
    def engine(self):
        """The process of the engine core, which has `kill()`, `suspend()` and `resume()`."""
        return next(p for p in psutil.Process(self.pid).children(True) if "EngineCore" in p.cmdline()[0])

    def kill(self, sig=signal.SIGKILL):
        """Signals the API server and its engine alike."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, sig)

    def wait(self):
        """Blocks until it serves."""
        deadline = time.monotonic() + START_TIMEOUT
        with httpx.Client(trust_env=False) as http:
            while self.alive and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    if http.get(f"{self.url}/health").status_code == 200:
                        return self
                time.sleep(0.1)
        raise AssertionError(f"vLLM did not start:\n{self.log[-6000:]}")

    async def call(self, method, path, body=None, **options):
        """Asks it directly, and returns when the whole reply has been read."""
        async with aiohttp.request(method, self.url + path, json=body, **options) as reply:
            await reply.read()
            return reply

    async def post(self, path, body=None, **options):
        return await self.call("POST", path, body, **options)

    async def get(self, path, **options):
        return await self.call("GET", path, **options)

    async def metric(self, name, **labels):
        """The sum of the matching series."""
        families = text_string_to_metric_families(await (await self.get("/metrics")).text())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


class Installation:
    def __init__(self, home, logs):
        self.home, self._logs = home, logs
        release = next(home.glob("venv/lib/*/site-packages/vllm-*.dist-info")).name.split("-")[1]
        self.version = tuple(map(int, release.split(".")[:2]))
        cache = str(home / "cache")
        env = {**os.environ, **COMMON_ENV, "VLLM_CACHE_ROOT": cache, "VLLM_CONFIG_ROOT": cache}
        for name in ("PYTHONDONTWRITEBYTECODE", "VLLM_TARGET_DEVICE"):
            env.pop(name, None)
        command = [home / "venv/bin/python", "-P", RIG / "forkserver.py"]
        self._forkserver = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, text=True, start_new_session=True
        )

    def launch(self, name, *flags, env=None, template="qwen3", parsers=True, port=None):
        """Returns before the server listens, so that several can start at once. The last of a flag wins."""
        port = port or free_port()
        log = self._logs / f"{name}-{port}.log"
        log.touch()
        arguments = [
            *(self.home / "thinker", "--served-model-name", MODEL, "--host", "127.0.0.1", "--port", port),
            *("--enforce-eager", "--enable-prompt-tokens-details"),
            *(("--chat-template", self.home / f"templates/{template}.jinja") if template else ()),
            *(PARSERS if parsers else ()),
            *flags,
        ]
        request = {"arguments": list(map(str, arguments)), "env": DEFAULT_ENV | (env or {}), "log": str(log)}
        print(json.dumps(request), file=self._forkserver.stdin, flush=True)
        pid = self._forkserver.stdout.readline()
        assert pid, "vLLM could not be imported"
        return Server(name, port, int(pid), log)

    def close(self):
        self._forkserver.communicate()
