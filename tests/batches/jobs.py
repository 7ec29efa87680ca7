"""A user of the Files and Batches APIs, and an engine that echoes."""

import json

import openai

from tests.support.proxy import chat_body
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
KEYS = {"keys": [{"name": name, "key": name} for name in ("ann", "bob")]}


def line(name, text=None, url=CHAT, body=None):
    fields = {
        "custom_id": str(name),
        "method": "POST",
        "url": url,
        "body": body or chat_body(text or str(name)),
    }
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


def lines(count):
    return b"".join(map(line, range(count)))


def text_of(received):
    return received.json["messages"][0]["content"]


async def echo(received):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text_of(received)},
        "finish_reason": "stop",
    }
    await received.reply({"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}})


def answering(count):
    """Gives a script that answers so many requests, and leaves the others open."""
    left = iter(range(count))

    async def script(received):
        await (received.hang() if next(left, None) is None else echo(received))

    return script


class User:
    def __init__(self, gateway, key="ann"):
        self.sdk = openai.AsyncOpenAI(base_url=gateway.url + "/v1", api_key=key, max_retries=0)
        self.sdk._client.headers["Connection"] = "close"

    async def upload(self, data):
        return await self.sdk.files.create(file=("job.jsonl", data), purpose="batch")

    async def submit(self, data, endpoint=CHAT, window="24h"):
        file = await self.upload(data)
        return await self.sdk.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window
        )

    async def until(self, batch, condition):
        async def reached():
            now = await self.sdk.batches.retrieve(batch.id)
            return now if condition(now) else None

        return await eventually(reached, timeout=60)

    async def completed(self, batch, count):
        return await self.until(batch, lambda now: now.request_counts.completed >= count)

    async def ended(self, batch):
        return await self.until(
            batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled")
        )

    async def results(self, batch):
        """Gives the ended batch and its results by `custom_id`, of which each must have exactly one."""
        batch, found = await self.ended(batch), []
        for name in filter(None, (batch.output_file_id, batch.error_file_id)):
            found += map(json.loads, (await self.sdk.files.content(name)).text.splitlines())
        results = {each["custom_id"]: each for each in found}
        assert len(found) == len(results) == batch.request_counts.total
        return batch, results

    async def run(self, data, **options):
        return await self.results(await self.submit(data, **options))


def said(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
