"""The routers under test: how they are named, and how each is started."""

import argparse
import re
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import yaml

from benchmarks.chats import build_chat
from benchmarks.processes import HOST, BenchmarkError, Program, Testbed, find_program, url_of

PRESETS = ("balanced", "gateway", "least-requests", "round-robin")
PEERS = ("smg", "vllm-router", "nginx")
ROUTER_HELP = (
    f"an llmproxy preset ({', '.join(PRESETS)}), a YAML file with a pool's `scheduler`, or a peer "
    f"({', '.join(PEERS)})"
)

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 10000000; client_max_body_size 64m; client_body_buffer_size 1m;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream fleet {{ least_conn; {servers} keepalive 512; keepalive_requests 10000000; }}
  server {{
    listen {host}:{port} backlog=2048;
    location / {{
      proxy_pass http://fleet; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_buffering off; proxy_read_timeout 10m;
    }}
  }}
}}
"""


@dataclass(frozen=True)
class Router:
    name: str
    replicas: int = 1
    shared_state: bool = False

    @property
    def is_peer(self) -> bool:
        return self.name in PEERS

    @property
    def label(self) -> str:
        title = self.name if self.is_peer else f"llmproxy {Path(self.name).stem}"
        replicas = f", {self.replicas} replicas" if self.replicas > 1 else ""
        return title.replace("nginx", "nginx least_conn") + replicas + ", shared state" * self.shared_state


@dataclass(frozen=True)
class Replica:
    url: str
    program: Program


def parse_router(text: str) -> Router:
    """Reads NAME[@REPLICAS][+state]."""
    match = re.fullmatch(r"(.+?)(?:@([1-9]\d?))?(\+state)?", text)
    if not match or not (match[1] in PRESETS + PEERS or Path(match[1]).is_file()):
        raise argparse.ArgumentTypeError(f"{text!r} is not {ROUTER_HELP}")
    router = Router(match[1], int(match[2] or 1), bool(match[3]))
    if router.is_peer and router.shared_state:
        raise argparse.ArgumentTypeError("+state is for llmproxy only")
    return router


def parse_single_router(text: str) -> Router:
    if (router := parse_router(text)).replicas > 1:
        raise argparse.ArgumentTypeError("this benchmark runs one replica")
    return router


def installed_peers() -> list[Router]:
    return [Router(name) for name in PEERS if shutil.which(name)]


async def start_router(
    testbed: Testbed, router: Router, endpoints: list[str], cores: list[int] | None = None
) -> list[Replica]:
    """Returns once every replica has served a completion."""
    state = ["--state", await _start_store(testbed)] if router.shared_state else []
    replicas = []
    for _ in range(router.replicas):
        port = testbed.port()
        command = _command(testbed, router, port, endpoints)
        replicas.append(Replica(url_of(port), testbed.start(router.label, *command, *state, cores=cores)))
    for replica in replicas:
        await replica.program.until(partial(_completes, replica.url))
    return replicas


async def _completes(url: str) -> bool:
    body = build_chat([("user", "Ready?")], max_tokens=1, stream=False).body
    headers, timeout = {"Content-Type": "application/json"}, aiohttp.ClientTimeout(5)
    async with aiohttp.request(
        "POST", f"{url}/v1/chat/completions", data=body, headers=headers, timeout=timeout
    ) as reply:
        return reply.status == 200


async def _start_store(testbed: Testbed) -> str:
    port, server = testbed.port(), find_program("valkey-server", "redis-server")
    await testbed.start(server, server, "--bind", HOST, "--port", port, "--save", "").until_listening(port)
    return f"redis://{HOST}:{port}"


def _command(testbed: Testbed, router: Router, port: int, endpoints: list[str]) -> list[object]:
    listen = ["--host", HOST, "--port", port]
    if not router.is_peer:
        return [
            sys.executable,
            "-m",
            "llmproxy",
            "serve",
            *listen,
            *_pool_flags(testbed, router.name, endpoints),
        ]
    program = find_program(router.name)
    if router.name == "nginx":
        folder = testbed.folder()
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in endpoints)
        (folder / "nginx.conf").write_text(_NGINX.format(host=HOST, port=port, servers=servers))
        return [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    flags = [*listen, "--policy", "cache_aware", "--log-level", "error", "--worker-urls", *endpoints]
    flags += ["--prometheus-host", HOST, "--prometheus-port", testbed.port()]
    if router.name == "smg":
        return [program, "launch", *flags, "--backend", "vllm", "--disable-tokenizer-autoload"]
    return [program, *flags, "--worker-startup-check-interval", 1]


def _pool_flags(testbed: Testbed, scheduler: str, endpoints: list[str]) -> list[object]:
    if scheduler in PRESETS:
        return ["--scheduler", scheduler, *(f"--backend={url}" for url in endpoints)]
    try:
        spec = yaml.safe_load(Path(scheduler).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BenchmarkError(f"cannot read {scheduler}: {error}") from None
    # The file holds the scheduler itself, or a pool's keys with `scheduler` among them.
    pool = spec if isinstance(spec, dict) and "scheduler" in spec else {"scheduler": spec}
    pool["discovery"] = [{"type": "static", "endpoints": endpoints}]
    config = testbed.folder() / "llmproxy.yaml"
    config.write_text(yaml.safe_dump({"pools": {"default": pool}}))
    return ["--config", config]
