"""Made-up users who hold conversations: a few long system prompts, and a history that grows each turn."""

import asyncio
import random
import uuid
from contextlib import suppress

import aiohttp
import orjson

from llmproxy.demo.fleet import ADAPTER, EMBEDDER, MODEL

_WORDS = "route cache token prompt stream queue server answer reason context model batch latency".split()  # noqa: SIM905
# Each assistant has a model, and a number of words in its system prompt.
_ASSISTANTS = ((MODEL, 600), (MODEL, 1500), (MODEL, 3000), (MODEL, 4500), (ADAPTER, 2000))
_USERS = 36


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words))


async def send_traffic(url: str) -> None:
    """Runs until cancelled."""
    rng = random.Random()
    assistants = [(model, _text(rng, words)) for model, words in _ASSISTANTS]
    async with aiohttp.ClientSession(url) as http, asyncio.TaskGroup() as users:
        users.create_task(_embedding_user(http, rng))
        users.create_task(_batch_user(http, rng))
        for _ in range(_USERS):
            users.create_task(_chat_user(http, rng, assistants))


async def _chat_user(
    http: aiohttp.ClientSession, rng: random.Random, assistants: list[tuple[str, str]]
) -> None:
    while True:
        model, system = rng.choice(assistants)
        messages = [{"role": "system", "content": system}]
        # Half of the conversations carry a session. The prefix index alone keeps the rest on their cache.
        headers = {"Session-ID": str(uuid.uuid4())} if rng.random() < 0.5 else {}
        for _ in range(rng.randint(3, 10)):
            await asyncio.sleep(rng.expovariate(1 / 2))
            messages.append({"role": "user", "content": _text(rng, rng.randint(20, 600))})
            body = {
                "model": model,
                "messages": messages,
                "max_tokens": rng.randint(60, 500),
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            # A request may fail while someone tries out a drain.
            with suppress(aiohttp.ClientError):
                async with http.post("/v1/chat/completions", json=body, headers=headers) as reply:
                    messages.append({"role": "assistant", "content": await _read_reply(reply)})


async def _embedding_user(http: aiohttp.ClientSession, rng: random.Random) -> None:
    instruction = _text(rng, 200)
    while True:
        await asyncio.sleep(rng.expovariate(1))
        body = {"model": EMBEDDER, "input": f"{instruction} {_text(rng, rng.randint(100, 600))}"}
        with suppress(aiohttp.ClientError):
            async with http.post("/v1/embeddings", json=body) as reply:
                await reply.read()


async def _batch_user(http: aiohttp.ClientSession, rng: random.Random) -> None:
    """Runs one job, which asks eight questions about each of fifty documents, in no order."""
    prompts = [f"{text} {_text(rng, 10)}" for text in (_text(rng, 600) for _ in range(50)) for _ in range(8)]
    rng.shuffle(prompts)
    lines = (
        orjson.dumps({"custom_id": str(number), "body": {"model": MODEL, "prompt": text, "max_tokens": 200}})
        for number, text in enumerate(prompts)
    )
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", b"\n".join(lines), filename="questions.jsonl")
    async with http.post("/v1/files", data=form, raise_for_status=True) as reply:
        order = {"input_file_id": (await reply.json())["id"], "endpoint": "/v1/completions"}
    (await http.post("/v1/batches", json=order, raise_for_status=True)).release()


async def _read_reply(reply: aiohttp.ClientResponse) -> str:
    events = [orjson.loads(line[5:]) async for line in reply.content if line.startswith(b"data: {")]
    return "".join(
        choice["delta"].get("content") or "" for event in events for choice in event.get("choices", ())
    )
