"""Starts the demo's parts and tells the newcomer what to try."""

import asyncio
import signal
import socket
import sys
from contextlib import AsyncExitStack

import uvloop

from llmproxy.app.plan import load_plan
from llmproxy.app.proxy import Proxy
from llmproxy.config.loading import ConfigSource, Overrides
from llmproxy.demo.traffic import send_traffic
from llmproxy.sim.server import SimServer, SimSettings
from llmproxy.tasks import Tasks
from llmproxy.telemetry.logs import Logs

_MODEL, _ADAPTER = "demo", "demo-lora"
_SPEEDS = (1.0, 1.0, 1.0, 0.5)

_WELCOME = """
llmproxy is serving the model "{model}" at {url}/v1, from {count} simulated vLLM servers.
Simulated users are chatting through it. The replies are filler text. Ctrl-C stops it all.

Ask twice with one Session-ID, and X-LLMProxy-Endpoint names the same server:

curl -i {url}/v1/chat/completions -H 'Content-Type: application/json' -H 'Session-ID: mine' \\
  -d '{{"model": "{model}", "max_tokens": 20, "messages": [{{"role": "user", "content": "Hello"}}]}}'

Or in Python, after `pip install openai`:

from openai import OpenAI
client = OpenAI(base_url="{url}/v1", api_key="unused", default_headers={{"Session-ID": "mine"}})
messages = [{{"role": "user", "content": "Hello"}}]
for chunk in client.chat.completions.create(model="{model}", messages=messages, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)

Metrics: {url}/metrics
"""


def run_demo(port: int | None) -> None:
    logs = Logs(sys.stderr)
    logs.start()
    try:
        uvloop.run(_run(_free_or_any(8080) if port is None else port, logs))
    finally:
        logs.stop()


def _free_or_any(port: int) -> int:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port


async def _run(port: int, logs: Logs) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        urls = []
        for speed in _SPEEDS:
            server = SimServer(SimSettings(model=_MODEL, loras=(_ADAPTER,), speed=speed))
            urls.append(await server.start())
            stack.push_async_callback(server.close)
        flags = Overrides(backend=urls, port=str(port), log_level="warning", access_log=False)
        proxy = Proxy(load_plan(ConfigSource(overrides=flags)), logs)
        await proxy.start()
        stack.push_async_callback(proxy.close)
        await proxy.gateway.ready.wait()
        traffic = Tasks()
        stack.push_async_callback(traffic.close)
        traffic.start(send_traffic(proxy.url, [_MODEL, _MODEL, _MODEL, _ADAPTER]))
        print(_WELCOME.format(url=proxy.url, model=_MODEL, count=len(urls)), flush=True)
        await stop.wait()
