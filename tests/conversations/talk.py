"""An engine that stores nothing, and a client of the Responses API."""

import json
import uuid

from llmproxy.conversations.records import SPACE

ON = {"store": True}
KEYS = {"keys": [{"name": name, "key": name} for name in ("ann", "bob")]}


def user(text):
    return {"role": "user", "content": text}


def reply_to(body, **members):
    name = uuid.uuid4().hex
    output = [
        {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [{"text": "Hm."}]},
        {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [{"text": "Yes."}]},
        {"type": "function_call", "id": f"fc_{name}", "call_id": name, "name": "look", "arguments": "{}"},
    ]
    usage = {"input_tokens": 5, "output_tokens": 3}
    echo = {"model": body.get("model"), "previous_response_id": None, "store": body.get("store")}
    return {"id": f"resp_{name}", "status": "completed", "output": output, "usage": usage, **echo, **members}


def event(kind, **members):
    data = json.dumps({"type": f"response.{kind}", **members})
    return f"event: response.{kind}\ndata: {data}\n\n".encode()


def opening(response):
    pending = response | {"status": "in_progress", "output": [], "usage": None}
    return event("created", response=pending), event("output_text.delta", delta="Yes.")


async def engine(received):
    if named := received.json.get("previous_response_id") if received.body else received.target.split("/")[3]:
        error = {"message": f"Response with id '{named}' not found.", "code": 404}
        return await received.reply({"error": error}, 404)
    response = reply_to(received.json)
    if received.json.get("stream"):
        return await received.stream(*opening(response), event("completed", response=response))
    return await received.reply(response)


def events_in(text):
    return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


class Caller:
    def __init__(self, gateway, key=""):
        self.gateway, self._headers = gateway, {"x-api-key": key} if key else {}

    async def post(self, given="Hi", after=None, path="", headers=None, **fields):
        body = {"model": "m", "input": given, **fields}
        if after:
            body["previous_response_id"] = after["id"]
        headers = self._headers | (headers or {})
        return await self.gateway.http.post(f"/v1/responses{path}", json=body, headers=headers)

    async def say(self, given="Hi", after=None, **fields):
        reply = await self.post(given, after, **fields)
        assert reply.status == 200, await reply.text()
        return events_in(await reply.text())[-1]["response"] if fields.get("stream") else await reply.json()

    async def call(self, method, response, rest=""):
        reply = await self.gateway.http.request(
            method, f"/v1/responses/{response['id']}{rest}", headers=self._headers
        )
        return reply.status, await reply.json()

    async def has(self, response):
        return {200: True, 404: False}[(await self.call("GET", response))[0]]

    async def sizes(self):
        return await self.gateway.proxy.dispatcher.services.storage.sizes(SPACE)
