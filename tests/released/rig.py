"""The real `llmproxy serve` with its servers, known only through its sockets and its log.

The generator runs this against the release too, so it imports nothing from the package.
"""

import asyncio
import json
import os
import re
import sys
import uuid
from contextlib import AsyncExitStack

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.backend import DONE, Backend, event
from tests.support.programs import free_port
from tests.support.valkey import Valkey
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
CLIENT_KEY = "client-secret"
ADMIN_KEY = "admin-secret"


def chat_body(text="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def pool_of(*backends, **keys):
    return {"discovery": [{"type": "static", "endpoints": [each.entry for each in backends]}], **keys}


async def engine(received):
    """Answers every route. A stream whose prompt is `hold` stays open."""
    path = received.target
    if path.startswith("/v1/responses"):
        known = re.search(r"resp_\w+", path)
        response_id = known[0] if known else f"resp_{uuid.uuid4().hex}"
        await received.reply({"id": response_id, "object": "response", "status": "completed", "output": []})
    elif path == "/v1/messages":
        await received.reply({"id": "msg_1", "type": "message", "content": [], "stop_reason": "end_turn"})
    elif path not in (CHAT, "/v1/completions"):
        await received.reply({"object": "list", "data": []})
    elif not received.json.get("stream"):
        choice = {"index": 0, "text": "Hello", "message": {"content": "Hello"}, "finish_reason": "stop"}
        prompt_tokens = len(received.body) // 4
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 1,
            "total_tokens": prompt_tokens + 1,
            "prompt_tokens_details": {"cached_tokens": 0},
        }
        await received.reply({"id": "c", "model": "m", "choices": [choice], "usage": usage})
    elif received.json["messages"][0]["content"] == "hold":
        await received.start_stream()
        await received.send(event("Hello"))
        await received.hang()
    else:
        await received.stream(event("Hello"), event("!", "stop"), DONE)


class Gateway:
    """`client` and `admin` send the key of their listener, and `stranger` sends none."""

    def __init__(self, client, admin, stranger):
        self.client = client
        self.admin = admin
        self.stranger = stranger

    async def post(self, path, body, headers=None):
        reply = await self.client.post(path, json=body, headers=headers)
        await reply.read()
        return reply

    async def ask_admin(self, path):
        reply = await self.admin.get(path)
        assert reply.status == 200, await reply.text()
        return await reply.json()

    async def decision(self, reply):
        return await self.ask_admin(f"/api/decisions/{reply.headers['X-Request-Id']}")

    async def families(self):
        page = await (await self.admin.get("/metrics")).text()
        return list(text_string_to_metric_families(page))

    async def metric(self, name, **labels):
        samples = [sample for family in await self.families() for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


class Rig(AsyncExitStack):
    """Stops everything that it started when its `async with` block ends. Plugins can be put in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder / uuid.uuid4().hex
        self.folder.mkdir()

    async def backend(self, name, script=engine, **options):
        server = await Backend(name, script, **options).start()
        self.push_async_callback(server.stop)
        return server

    async def valkey(self):
        server = Valkey(self.folder / "valkey", (), password=None, sentinel=False)
        self.callback(server.kill)
        self.push_async_callback(server.client.aclose)
        return await server.start()

    async def sleeping_pool(self):
        """Gives the config of a pool that never finishes waking, and the server of its webhook."""
        hook = await self.backend("hook", lambda received: received.hang())
        endpoint = {"url": f"127.0.0.1:{free_port()}", "name": "asleep"}
        activator = {"type": "webhook", "up": hook.url, "down": hook.url, "timeout": "10m"}
        pool = {
            "discovery": [{"type": "static", "endpoints": [endpoint]}],
            "pre_schedule": {"type": "scale-from-zero", "activator": activator},
        }
        return pool, hook

    async def gateway(self, **config):
        config = {
            "listen": "127.0.0.1:0",
            "admin": {"listen": "127.0.0.1:0", "key": ADMIN_KEY},
            "auth": {"keys": [{"name": "team", "key": CLIENT_KEY}]},
            **config,
        }
        config_file = self.folder / f"{uuid.uuid4().hex}.json"
        config_file.write_text(json.dumps(config))
        log = config_file.with_suffix(".log")
        with log.open("w") as output:
            command = [sys.executable, "-m", "llmproxy", "serve", "--config", config_file]
            environ = {**os.environ, "PYTHONPATH": str(self.folder)}
            process = await asyncio.create_subprocess_exec(*command, stderr=output, env=environ)
        self.push_async_callback(_kill, process)

        async def url_after(words):
            def logged():
                assert process.returncode is None, log.read_text()
                return re.search(rf"{words} (http://[\d.:]+)", log.read_text())

            return (await eventually(logged, timeout=60))[1]

        url = await url_after("Listening on")
        gateway = Gateway(
            client=await self.session(url, CLIENT_KEY),
            admin=await self.session(await url_after("admin API at"), ADMIN_KEY),
            stranger=await self.session(url),
        )

        async def ready():
            return (await gateway.stranger.get("/health")).status == 200

        await eventually(ready)
        return gateway

    async def session(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return await self.enter_async_context(aiohttp.ClientSession(url, headers=headers))


async def _kill(process):
    if process.returncode is None:
        process.kill()
    await process.wait()
