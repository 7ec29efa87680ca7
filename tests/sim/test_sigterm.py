"""How replies end when the server stops. The recordings are of vLLM 0.32.0."""

import asyncio
import json
import re
from pathlib import Path

import aiohttp
import pytest

from tests.support.waiting import eventually

RECORDINGS = Path(__file__).parent / "recordings" / "sigterm"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 100_000},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 100_000},
    "/v1/messages": {"model": "smol", "messages": HELLO, "max_tokens": 100_000},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 100_000},
}
BROKEN = ": connection broken here"
SIGNS = re.compile(
    rf'^event: \S+|^data: \[DONE\]|^{BROKEN}|"(?:finish_reason|stop_reason|status|code|role)":[\w"]+'
    r'|"type":"(?:api_error|InternalServerError)"',
    re.MULTILINE,
)


def signs(text):
    """Gives the parts of a reply by which a gateway tells how it ended."""
    return sorted(SIGNS.findall(text.replace('": ', '":')))


async def read_all(reply):
    received = b""
    try:
        async for chunk in reply.content.iter_any():
            received += chunk
    except aiohttp.ClientPayloadError:
        received += BROKEN.encode()
    return received.decode()


@pytest.mark.parametrize("recording", sorted(RECORDINGS.glob("*.http")), ids=lambda path: path.stem)
async def test_a_queued_request_ends_as_recorded(start_sim, recording):
    async def ask():
        reply = await sim.http.post(request["path"], json=request["body"])
        reading = asyncio.create_task(read_all(reply))
        answered.set()
        return reply.status, signs(await reading)

    request = json.loads(recording.with_suffix(".request.json").read_text())
    sim = await start_sim(on_sigterm="kill" if recording.name.startswith("killed") else "abort")
    await sim.http.post("/sleep")
    answered = asyncio.Event()
    asking = asyncio.create_task(ask())
    await eventually(
        lambda: answered.is_set() if request["body"].get("stream") else sim.server.model.engine.waiting
    )
    await sim.server.close()
    recorded = recording.read_text()
    if request["path"] == "/v1/messages":  # Newer releases give the error Anthropic's own type.
        recorded = re.sub("internal_error|InternalServerError", "api_error", recorded)
    assert await asking == (int(recorded.split()[1]), signs(recorded))


@pytest.mark.parametrize(
    ("on_sigterm", "path", "ending"),
    [
        ("abort", "/v1/chat/completions", r'"content":""[^\n]*"finish_reason":"abort".*\n\ndata: \[DONE\]'),
        ("abort", "/v1/completions", r'"text":""[^\n]*"finish_reason":"abort".*\n\ndata: \[DONE\]'),
        ("abort", "/v1/messages", r'"stop_reason":null.*\n\nevent: message_stop\n.*'),
        (
            "abort",
            "/v1/responses",
            r'event: response.completed\n.*"object":"response","status":"completed".*',
        ),
        ("kill", "/v1/chat/completions", r'null}]}\n\ndata: {"error":.*"code":500}}\n\ndata: \[DONE\]'),
        ("kill", "/v1/completions", r'null}]}\n\ndata: {"error":.*"code":500}}\n\ndata: \[DONE\]'),
        ("kill", "/v1/messages", r'"content_block_stop".*\n\nevent: error\n.*"api_error".*'),
        ("kill", "/v1/responses", rf"event: response.output_text.delta\n.*\n\n{BROKEN}"),
    ],
)
async def test_a_running_stream_ends_as_vllms_does(start_sim, on_sigterm, path, ending):
    sim = await start_sim(on_sigterm=on_sigterm, speed=1)
    reading = asyncio.create_task(read_all(await sim.http.post(path, json={**BODIES[path], "stream": True})))
    await eventually(lambda: sim.server.model.engine.totals.generation_tokens > 2)
    await sim.server.close()
    assert re.search(rf"{ending}\s*\Z", await reading)
