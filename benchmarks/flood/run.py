"""Plays batch jobs and light chat through one lane, and counts what each API key gets."""

import asyncio
import time
from collections import Counter

import aiohttp

from benchmarks.chats import Chat, build_chat
from benchmarks.checked_chat import Ending, Outcome
from benchmarks.closed_loop import RETRY_SECONDS, Window
from benchmarks.lanes import Lane
from benchmarks.randomness import TrafficRandom

# These are median sizes, in tokens. No two prompts share a prefix, so caches play no part.
_BATCH_PROMPT = 3500
_BATCH_REPLY = 250
_CHAT_PROMPT = 300
_CHAT_REPLY = 80
LONGEST_REQUEST = 16_000
# A job opens its requests over this share of the warm-up.
_OPENING_SHARE = 0.4


class Flood:
    def __init__(self, lane: Lane, window: Window, seed: int) -> None:
        self.lane = lane
        self._window = window
        self._seed = seed
        # Tokens are counted by key as they arrive, and a prompt's with the first of its reply.
        self.prompt_tokens: Counter[str] = Counter()
        self.output_tokens: Counter[str] = Counter()
        self.chat_waits: list[float] = []

    async def keep_one_open(self, session: aiohttp.ClientSession, key: str, slot: int) -> None:
        """Sends a batch job's requests one after another, until it is cancelled."""
        rng = TrafficRandom(f"{self._seed} slot {slot}")
        await asyncio.sleep(rng.random() * _OPENING_SHARE * (self._window.start - time.monotonic()))
        while True:
            chat = build_chat([rng.message("user", _BATCH_PROMPT)], rng.size(_BATCH_REPLY))
            if (await self._send(session, chat, key)).ending is not Ending.WHOLE:
                await asyncio.sleep(RETRY_SECONDS)

    async def play_chat(self, session: aiohttp.ClientSession, key: str, rate: float) -> None:
        """Sends at random times within the window, and returns when all of those requests have ended."""
        rng = TrafficRandom(f"{self._seed} chat")
        async with asyncio.TaskGroup() as requests:
            for offset in rng.arrivals(rate, self._window.seconds):
                chat = build_chat([rng.message("user", _CHAT_PROMPT)], rng.size(_CHAT_REPLY))
                await asyncio.sleep(self._window.start + offset - time.monotonic())
                requests.create_task(self._time_chat(session, chat, key))

    async def _time_chat(self, session: aiohttp.ClientSession, chat: Chat, key: str) -> None:
        outcome = await self._send(session, chat, key)
        if outcome.ending is Ending.WHOLE:
            self.chat_waits.append(outcome.first_token_seconds)

    async def _send(self, session: aiohttp.ClientSession, chat: Chat, key: str) -> Outcome:
        uncounted_prompt = chat.prompt_tokens

        def on_tokens(count: int) -> None:
            nonlocal uncounted_prompt
            if time.monotonic() in self._window:
                self.prompt_tokens[key] += uncounted_prompt
                self.output_tokens[key] += count
            uncounted_prompt = 0

        return await self.lane.send(session, chat, key, on_tokens)
