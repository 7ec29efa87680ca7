"""The routers under test: how they are named, and how each is started."""

import argparse
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import yaml

from benchmarks.chats import build_chat
from benchmarks.processes import HOST, BenchmarkError, Program, Testbed, find_program, url_of
from llmproxy.planning.replay.client import bearer
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import TOKEN_BYTES

PRESETS = ("balanced", "gateway", "least-requests", "round-robin")
PROXIES = ("smg", "vllm-router", "nginx")  # The peers that stand in front of any HTTP server.
# A scheduler for agents must be told each cache's size, and each agent's name in a header.
_AGENT_HEADERS = {"vllm-router:agents": "x-session-id", "dynamo:agents": "x-dynamo-session-id"}
PEERS = (*PROXIES, "dynamo", *_AGENT_HEADERS)
# Dynamo is a library, so this variable names the Python that has it.
_DYNAMO_PYTHON = "DYNAMO_PYTHON"
ROUTER_HELP = (
    f"an llmproxy preset ({', '.join(PRESETS)}), a YAML file with a pool's `scheduler`, or a peer "
    f"({', '.join(PEERS)}). Flags may follow within the same quotes, as in 'balanced --no-hold'"
)
ROUTER_SYNTAX = "NAME[@N][+state]"
REPLICATED_ROUTER_HELP = (
    f"{ROUTER_HELP}. @N spreads requests at random over N replicas, and +state gives them one Valkey"
)

# This is the content of an llmproxy config file.
Config = dict[str, Any]

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 32768; }}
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
    flags: tuple[str, ...] = ()

    @property
    def is_peer(self) -> bool:
        return self.name in PEERS

    @property
    def is_dynamo(self) -> bool:
        return self.name.startswith("dynamo") and self.is_peer

    def headers_of(self, agent: int) -> dict[str, str]:
        return {header: f"agent-{agent}"} if (header := _AGENT_HEADERS.get(self.name)) else {}

    @property
    def label(self) -> str:
        title = self.name if self.is_peer else f"llmproxy {Path(self.name).stem}"
        title = " ".join([title.replace("nginx", "nginx least_conn"), *self.flags])
        replicas = f", {self.replicas} replicas" if self.replicas > 1 else ""
        return title + replicas + ", shared state" * self.shared_state


@dataclass(frozen=True)
class Replica:
    url: str
    program: Program


def parse_router(text: str) -> Router:
    """Reads NAME[@REPLICAS][+state][ --FLAG ...]."""
    match = re.fullmatch(r"(.+?)(?:@([1-9]\d?))?(\+state)?( +--.*)?", text)
    if not match or not (match[1] in PRESETS + PEERS or Path(match[1]).is_file()):
        raise argparse.ArgumentTypeError(f"{text!r} is not {ROUTER_HELP}")
    router = Router(match[1], int(match[2] or 1), bool(match[3]), tuple(shlex.split(match[4] or "")))
    if router.is_peer and router.shared_state:
        raise argparse.ArgumentTypeError("+state is for llmproxy only")
    return router


def parse_single_router(text: str) -> Router:
    if (router := parse_router(text)).replicas > 1:
        raise argparse.ArgumentTypeError("this benchmark runs one replica")
    return router


def installed_peers(names: Iterable[str] = PROXIES) -> list[Router]:
    return [Router(name) for name in names if shutil.which(_program_of(name))]


def _program_of(peer: str) -> str:
    name = peer.partition(":")[0]
    return os.environ.get(_DYNAMO_PYTHON, f"${_DYNAMO_PYTHON}") if name == "dynamo" else name


def read_config(path: Path) -> Config:
    """The benchmark gives the pool `default` its scheduler and its endpoints, and there can be no other."""
    config = _read_yaml(path)
    pools = config.get("pools", {}) if isinstance(config, dict) else None
    if (
        not isinstance(pools, dict)
        or set(pools) - {"default"}
        or not isinstance(pools.get("default", {}), dict)
    ):
        raise BenchmarkError(f"{path} must be an llmproxy config with no pool but `default`")
    return dict(config)


def keys_of(config: Config) -> dict[str, str]:
    """Gives the API keys that a config has in the clear, by name."""
    try:
        return {entry["name"]: entry["key"] for entry in config["auth"]["keys"] if "key" in entry}
    except (KeyError, TypeError):
        return {}


async def start_router(
    testbed: Testbed,
    router: Router,
    endpoints: list[str],
    cores: list[int] | None = None,
    config: Config | None = None,
    kv_tokens: int = SimSettings.kv_tokens,
) -> list[Replica]:
    """Returns once every replica has served a completion. Peers do without `config`."""
    config = config or {}
    state = ["--state", await _start_store(testbed)] if router.shared_state else []
    replicas = []
    for _ in range(router.replicas):
        port = testbed.port()
        if router.is_peer:
            command = _peer_command(testbed, router.name, port, endpoints, kv_tokens)
        else:
            command = _llmproxy_command(testbed, router.name, port, endpoints, config)
        program = testbed.start(router.label, *command, *state, *router.flags, cores=cores)
        replicas.append(Replica(url_of(port), program))
    key = next(iter(keys_of(config).values()), None)
    for replica in replicas:
        await replica.program.until(partial(_completes, replica.url, key))
    return replicas


async def _completes(url: str, key: str | None) -> bool:
    body = build_chat([("user", "Ready?")], max_tokens=1, stream=False).body
    headers = {"Content-Type": "application/json", **bearer(key)}
    timeout = aiohttp.ClientTimeout(5)
    async with aiohttp.request(
        "POST", f"{url}/v1/chat/completions", data=body, headers=headers, timeout=timeout
    ) as reply:
        return reply.status == 200


async def _start_store(testbed: Testbed) -> str:
    port = testbed.port()
    server = find_program("valkey-server", "redis-server")
    await testbed.start(server, server, "--bind", HOST, "--port", port, "--save", "").until_listening(port)
    return f"redis://{HOST}:{port}"


def _peer_command(
    testbed: Testbed, name: str, port: int, endpoints: list[str], kv_tokens: int
) -> list[object]:
    program = find_program(_program_of(name))
    if name.startswith("dynamo"):
        stack = [program, "-P", Path(__file__).with_name("dynamo_stack.py"), "--host", HOST, "--port", port]
        stack += ["--model", SimSettings.model, "--cache-bytes", kv_tokens * TOKEN_BYTES]
        return [*stack, "--servers", *endpoints, *["--agents"] * (name in _AGENT_HEADERS)]
    if name == "nginx":
        folder = testbed.folder()
        servers = " ".join(f"server {url.removeprefix('http://')};" for url in endpoints)
        (folder / "nginx.conf").write_text(_NGINX.format(host=HOST, port=port, servers=servers))
        return [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    flags = ["--host", HOST, "--port", port, "--policy", "cache_aware", "--log-level", "error"]
    flags += ["--worker-urls", *endpoints]
    flags += ["--prometheus-host", HOST, "--prometheus-port", testbed.port()]
    if name == "smg":
        return [program, "launch", *flags, "--backend", "vllm", "--disable-tokenizer-autoload"]
    if name in _AGENT_HEADERS:
        scheduling = {
            "program_scheduling_enable_key": "auto",
            "global_queue": True,
            "token_capacity_per_dp_rank": kv_tokens,
            "binding_strategy": "reasoning_token_balance",
        }
        flags += ["--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(scheduling)]
    return [program, *flags, "--worker-startup-check-interval", 1]


def _llmproxy_command(
    testbed: Testbed, scheduler: str, port: int, endpoints: list[str], config: Config
) -> list[object]:
    serve = [sys.executable, "-m", "llmproxy", "serve", "--host", HOST, "--port", port]
    if scheduler in PRESETS and not config:
        return [*serve, "--scheduler", scheduler, *(f"--backend={url}" for url in endpoints)]
    spec = scheduler if scheduler in PRESETS else _read_yaml(Path(scheduler))
    pool = {
        **config.get("pools", {}).get("default", {}),
        # A file holds the scheduler itself, or a pool's keys with `scheduler` among them.
        **(spec if isinstance(spec, dict) and "scheduler" in spec else {"scheduler": spec}),
        "discovery": [{"type": "static", "endpoints": endpoints}],
    }
    path = testbed.folder() / "llmproxy.yaml"
    path.write_text(yaml.safe_dump({**config, "pools": {"default": pool}}))
    return [*serve, "--config", path]


def _read_yaml(path: Path) -> Any:
    try:
        return yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
