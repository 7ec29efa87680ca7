"""A stored response stays with the key that made it, whatever id another key asks for."""

import asyncio
import json
from itertools import count

import pytest

KEYS = {"keys": [{"name": name, "key": name} for name in ("owner", "other")]}


def vllm_store(overlap=None):
    stored, numbers = {}, count()

    async def script(received):
        if received.method == "GET":
            response = stored.get(received.target.rpartition("/")[2])
            return await received.reply(response or {}, 200 if response else 404)
        body = received.json
        response = {"metadata": body.get("metadata"), "id": body.get("request_id") or f"resp_{next(numbers)}"}
        response["instructions"] = body["instructions"]
        if body.get("store", True):
            stored[response["id"]] = response
        if overlap:
            await overlap.wait()
        if body.get("stream"):
            done = {"type": "response.completed", "response": response}
            return await received.stream(b"data: %b\n\n" % json.dumps(done).encode())
        return await received.reply(response)

    return script


async def create(gateway, key, **fields):
    body = {"model": "m", "input": "Hi", "instructions": key, **fields}
    reply = await gateway.http.post("/v1/responses", json=body, headers={"x-api-key": key})
    assert reply.status == 200
    data = json.loads((await reply.text()).removeprefix("data: "))
    return data.get("response", data)["id"]


async def retrieve(gateway, key, response_id):
    reply = await gateway.http.get(f"/v1/responses/{response_id}", headers={"x-api-key": key})
    return reply.status, (await reply.json()).get("instructions")


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"store": False}])
async def test_another_key_cannot_choose_the_id_of_a_stored_response(backend, proxy, fields):
    gateway = await proxy(await backend(script=vllm_store()), auth=KEYS)
    made = await create(gateway, "owner")
    assert await create(gateway, "other", request_id=made, metadata={"id": made}, **fields) != made
    assert await retrieve(gateway, "owner", made) == (200, "owner")
    assert await retrieve(gateway, "other", made) == (404, None)


@pytest.mark.parametrize("fields", [{}, {"stream": True}, {"background": True}])
async def test_keys_that_choose_one_id_at_once_each_read_their_own(backend, proxy, fields):
    server = await backend(script=vllm_store(asyncio.Barrier(2)))
    gateways = {name: await proxy(server, auth=KEYS) for name in ("owner", "other")}  # They share no state.
    made = await asyncio.gather(
        *(
            create(gateway, name, request_id="same", rid="same", **fields)
            for name, gateway in gateways.items()
        )
    )
    for (name, gateway), response_id in zip(gateways.items(), made, strict=True):
        assert await retrieve(gateway, name, response_id) == (200, name)
    assert not any("rid" in received.json for received in server.requests if received.body)


async def test_the_only_key_may_choose_its_ids(backend, proxy):
    gateway = await proxy(await backend(script=vllm_store()), auth={"keys": KEYS["keys"][:1]})
    assert [await create(gateway, "owner", request_id="mine") for _ in range(2)] == ["mine"] * 2
    assert await retrieve(gateway, "owner", "mine") == (200, "owner")


async def test_a_response_that_is_not_stored_has_no_owner(backend, proxy):
    gateway = await proxy(await backend(script=vllm_store()), auth=KEYS)
    await create(gateway, "owner", store=False)
    assert len(gateway.proxy.sessions.maps["response"]) == 0


async def test_the_id_of_a_response_too_large_to_hold_is_found(backend, proxy):
    gateway = await proxy(await backend(script=vllm_store()), auth=KEYS)
    made = await create(gateway, "owner", metadata={"id": "x" * 1_500_000})
    assert await retrieve(gateway, "owner", made) == (200, "owner")
