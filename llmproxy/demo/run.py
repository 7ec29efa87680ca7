"""Starts the demo's parts and tells the newcomer what to try."""

import asyncio
import signal
import socket
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson
import uvloop

from llmproxy.admin.server import AdminServer
from llmproxy.app.plan import Plan, load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.config.loading import ConfigSource, Overrides
from llmproxy.demo.fleet import MODEL, SERVERS, Fleet
from llmproxy.demo.outages import cause_outages
from llmproxy.demo.traffic import send_traffic
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs
from llmproxy.waiting import first_of

_WELCOME = """
llmproxy is serving the model "{model}" at {url}/v1, from {count} simulated vLLM servers.
Simulated users chat through it, beside a batch job. The replies are filler text. Ctrl-C stops it all.
About once a minute the busiest server is killed, and its streams go on elsewhere.

Ask twice with one Session-ID, and X-LLMProxy-Endpoint names the same server:

curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' -H 'Session-ID: mine' \\
  -d '{{"model": "{model}", "max_tokens": 20, "messages": [{{"role": "user", "content": "Hello"}}]}}'

Or in Python, after `pip install openai`:

from openai import OpenAI
client = OpenAI(base_url="{url}/v1", api_key="unused", default_headers={{"Session-ID": "mine"}})
messages = [{{"role": "user", "content": "Hello"}}]
for chunk in client.chat.completions.create(model="{model}", messages=messages, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)

Ask why a request went where it did, by the X-Request-Id of its reply:

llmproxy explain REQUEST_ID --admin {admin_address}

Metrics:   {url}/metrics
Dashboard: {admin_url}/
"""


def run_demo(port: int | None, admin: str | None) -> None:
    port = _free_port_or_zero(8080) if port is None else port
    admin = admin or f"127.0.0.1:{0 if port == 8081 else _free_port_or_zero(8081)}"
    flags = Overrides(port=str(port), admin=admin, data_dir="none", log_level="warning", access_log=False)
    logs = Logs(sys.stderr)
    logs.start()
    try:
        uvloop.run(_run(flags, logs))
    finally:
        logs.stop()


def _free_port_or_zero(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port


def _plan(pools: dict[str, Any], flags: Overrides) -> Plan:
    with TemporaryDirectory() as folder:
        path = Path(folder, "demo.json")
        path.write_bytes(orjson.dumps({"pools": pools, "topology": {"zone": SERVERS[0].zone}}))
        return load_plan(ConfigSource(path, flags))


async def _run(flags: Overrides, logs: Logs) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        fleet = Fleet()
        stack.push_async_callback(fleet.close)
        for server in SERVERS:
            await fleet.start(server)
        proxy = Proxy(_plan(fleet.pools(), flags), logs)
        await proxy.start()
        stack.push_async_callback(proxy.close)
        await proxy.dispatcher.ready.wait()
        admin = next(service.url for service in proxy.services if isinstance(service, AdminServer))
        links = {"url": proxy.url, "admin_url": admin, "admin_address": admin.removeprefix("http://")}
        print(_WELCOME.format(model=MODEL, count=len(SERVERS), **links), flush=True)
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.start(send_traffic(proxy.url))
        await first_of(cause_outages(fleet, proxy.recorder.recent, links["admin_address"]), stop.wait())
