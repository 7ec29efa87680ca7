"""One run of a trace: each request is sent at its time, whatever the replies to others do.

A conversation is the exception. Its next turn waits for the reply to the last, and then for as long as its
user did.
"""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
import orjson
from xxhash import xxh3_64_hexdigest

from llmproxy.planning.replay.client import Reply, bearer, new_session, send_chat
from llmproxy.planning.replay.report import Tally
from llmproxy.planning.replay.target import Model, Target
from llmproxy.planning.replay.text import Prompts
from llmproxy.planning.trace import BLOCK_TOKENS, Line, previous_turns

# A prompt leaves this much of the context free, for the chat template and for words that take two tokens.
_SPARE_TOKENS = 64
_SPARE_SHARE = 0.02
_BURST = 32  # So many requests that are due go out in one turn of the loop, before replies are read again.


@dataclass(frozen=True)
class Options:
    speed: float = 1.0
    timeout: float = 600.0
    block_tokens: int = BLOCK_TOKENS
    session_header: str = "Session-ID"


class Run:
    """Each has text and sessions of its own, so it finds nothing of another run in a cache."""

    def __init__(self, trace: Sequence[Line], target: Target, options: Options) -> None:
        self.tally = Tally()
        self._trace = trace
        self._target = target
        self._options = options
        self._salt = secrets.token_hex(8)
        self._prompts = Prompts(trace, self._salt, options.block_tokens)
        self._previous = previous_turns(trace)
        self._sends_ignore_eos = True

    async def play(self) -> None:
        last_waiters = {previous: index for index, previous in enumerate(self._previous)}
        awaited: dict[int, asyncio.Task[float]] = {}  # The requests that a turn still to come waits for.
        async with new_session(self._options.timeout) as http, asyncio.TaskGroup() as requests:
            started = monotonic()
            for index, line in enumerate(self._trace):
                due = started + self._seconds(line.timestamp)
                if due > monotonic() or index % _BURST == 0:
                    await asyncio.sleep(max(due - monotonic(), 0))
                last_turn = None
                if (previous := self._previous[index]) is not None:
                    last_turn = (
                        awaited.pop(previous) if last_waiters[previous] == index else awaited[previous]
                    )
                request = requests.create_task(self._request(http, index, due, last_turn))
                if index in last_waiters:
                    awaited[index] = request

    def _seconds(self, trace_ms: float) -> float:
        return trace_ms / 1000 / self._options.speed

    async def _request(
        self, http: aiohttp.ClientSession, index: int, due: float, last_turn: asyncio.Task[float] | None
    ) -> float:
        """Gives the moment at which it ended."""
        line = self._trace[index]
        if last_turn and (previous := self._previous[index]) is not None:
            last = self._trace[previous]
            pause = 0 if last.total_ms is None else line.timestamp - last.timestamp - last.total_ms
            due = max(due, await last_turn + self._seconds(pause))
            await asyncio.sleep(max(due - monotonic(), 0))
        model = self._target.models[line.model % len(self._target.models)]
        prompt, output = self._lengths(line, model)
        body = {
            "model": model.name,
            "messages": [{"role": "user", "content": self._prompts.text(index, prompt)}],
            "max_tokens": output,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"n": line.sequences} if line.sequences > 1 else {}),
        }
        self.tally.note_sent(monotonic() - due)
        reply = await self._send(http, body, self._headers(line))
        if not (reply.error or reply.is_finished):
            reply.error, reply.message = "cut", "The reply ended with no finish reason."
        self.tally.add(reply, prompt, output * line.sequences)
        return monotonic()

    async def _send(
        self, http: aiohttp.ClientSession, body: dict[str, Any], headers: dict[str, str]
    ) -> Reply:
        """Engines need `ignore_eos` for a reply of the full length, but a hosted service may refuse it."""
        url = self._target.url
        if self._sends_ignore_eos:
            reply = await send_chat(http, url, orjson.dumps(body | {"ignore_eos": True}), headers)
            if reply.error not in ("status 400", "status 422") or "ignore_eos" not in reply.message:
                return reply
        reply = await send_chat(http, url, orjson.dumps(body), headers)
        self._sends_ignore_eos &= bool(reply.error)
        return reply

    def _lengths(self, line: Line, model: Model) -> tuple[int, int]:
        """Gives the tokens of the prompt and of each reply."""
        prompt, output = line.input_length, max(line.output_length // line.sequences, 1)
        if model.context is None:
            return prompt, output
        room = max(int(model.context * (1 - _SPARE_SHARE)) - _SPARE_TOKENS, 2)
        if prompt + output > room:
            self.tally.shortened += 1
            output = min(output, max(room - prompt, room // 2))
            prompt = min(prompt, room - output)
        return prompt, output

    def _headers(self, line: Line) -> dict[str, str]:
        headers = bearer(self._target.keys[line.key % len(self._target.keys)])
        if line.has_session and line.conversation is not None:
            session = xxh3_64_hexdigest(f"{self._salt} {line.conversation}".encode())
            headers[self._options.session_header] = session
        return headers
