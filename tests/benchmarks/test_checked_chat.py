import pytest
from aiohttp import web

from benchmarks.chats import build_chat
from benchmarks.checked_chat import Ending, send_chat
from llmproxy.planning.replay.client import new_session
from llmproxy.sim.server import SimServer, SimSettings
from llmproxy.sim.streaming import DONE, data_event

HELLO = [("user", "Hello")]
CHAT = build_chat(HELLO, 2)


def event(delta, finish_reason=None, **fields):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return data_event({"id": "a", "choices": [choice], **fields})


def usage(prompt_tokens, completion_tokens, cached_tokens=0):
    counts = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    return data_event({"id": "a", "choices": [], "usage": counts})


ROLE = event({"role": "assistant", "content": ""})
START = ROLE + event({"content": CHAT.text[:4]})
REST = {"content": CHAT.text[4:]}
LAST = event(REST, "length")
END = usage(CHAT.prompt_tokens, 2) + DONE
ERROR = data_event({"error": {"message": "lost"}})
REPLIES = {
    "uncut": (200, START + LAST + END, True, Ending.WHOLE),
    "short": (200, START, True, Ending.WRONG_TEXT),
    "short with an end": (200, START + END, True, Ending.WRONG_TEXT),
    "started over": (200, START + event({"content": CHAT.text}, "length") + END, True, Ending.WRONG_TEXT),
    "two roles": (200, START + ROLE + LAST + END, True, Ending.MALFORMED),
    "two ids": (200, START + event(REST, "length", id="b") + END, True, Ending.MALFORMED),
    "two finishes": (200, START + LAST + event({}, "length") + END, True, Ending.MALFORMED),
    "no finish": (200, START + event(REST) + END, True, Ending.MALFORMED),
    "two ends": (200, START + DONE + LAST + END, True, Ending.MALFORMED),
    "leaked ids": (200, START + event(REST, "length", prompt_token_ids=[1]) + END, True, Ending.MALFORMED),
    "no usage": (200, START + LAST + DONE, True, Ending.MALFORMED),
    "uncorrected usage": (
        200,
        START + LAST + usage(CHAT.prompt_tokens + 1, 1) + DONE,
        True,
        Ending.MALFORMED,
    ),
    "too much cached": (200, START + LAST + usage(CHAT.prompt_tokens, 2, 99) + DONE, True, Ending.MALFORMED),
    "error event": (200, START + ERROR, True, Ending.CUT),
    "abort": (200, START + event({}, "abort") + DONE, True, Ending.CUT),
    "broken": (200, START, False, Ending.CUT),
    "broken at once": (200, b"", False, Ending.FAILED),
    "error at once": (200, ERROR, True, Ending.FAILED),
    "refused": (502, b"{}", True, Ending.FAILED),
}


@pytest.mark.parametrize(("status", "body", "clean_end", "ending"), REPLIES.values(), ids=REPLIES)
async def test_the_client_tells_how_a_reply_ended(aiohttp_server, status, body, clean_end, ending):
    async def answer(request):
        await request.read()
        response = web.StreamResponse(status=status, headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(body)
        if not clean_end:
            request.transport.close()
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    server = await aiohttp_server(app)
    async with new_session(30) as session:
        assert (await send_chat(session, f"http://127.0.0.1:{server.port}", CHAT)).ending is ending


@pytest.mark.parametrize("max_tokens", [None, 10])
@pytest.mark.parametrize("options", [{}, {"stream": False}, {"include_usage": False}, {"choices": 2}])
async def test_the_simulator_gives_the_expected_reply(max_tokens, options):
    server = SimServer(SimSettings(speed=100, tokens_per_event=4, add_bos=True))
    chat = build_chat(HELLO, max_tokens, **options)
    counts = []
    try:
        async with new_session(30) as session:
            outcome = await send_chat(session, await server.start(), chat, on_tokens=counts.append)
    finally:
        await server.close()
    stop_tokens = 0 if max_tokens else chat.choices
    assert (outcome.ending, sum(counts) + stop_tokens) == (Ending.WHOLE, chat.output_tokens)
