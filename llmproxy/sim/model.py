"""The served model: its names, its limits, and the engine run against the clock."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmproxy.sim.bodies import Body, optional
from llmproxy.sim.engine import Engine
from llmproxy.sim.errors import ApiError
from llmproxy.sim.generation import Generation
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.text import tokens_to_natural_end
from llmproxy.sim.tokens import count_tokens

# Late timers are made up for, so that a busy machine does not slow the model, but a frozen process
# does not wake to find its work done.
_MAX_LAG = 0.25
_MAX_STEPS_AT_ONCE = 256


class Model:
    def __init__(self, settings: SimSettings) -> None:
        self.settings = settings
        self.engine = Engine(settings)
        self.adapters = {name: name for name in settings.loras}
        self.started = time.time()
        self.sleep_level = 0
        self.stopping = False
        self._timer: asyncio.Handle | None = None
        self._step_ends: float | None = None

    def resolve(self, body: Body) -> str:
        name = optional(body, "model", str) or self.settings.model
        if name != self.settings.model and name not in self.adapters:
            raise ApiError(
                404, f"The model `{name}` does not exist. Valid aliases: {self.settings.model}.", "model"
            )
        return name

    def prepare(self, body: Body, prompt: bytes, limit: int | None, min_tokens: int = 0) -> Generation:
        """Checks a request. Nothing runs before `start`."""
        name = self.resolve(body)
        room = self._room_for_reply(count_tokens(prompt), limit)
        if limit is None:
            wanted = max(min_tokens, tokens_to_natural_end(prompt, self.settings.reply_tokens))
        else:
            wanted = limit
        adapter = name if name in self.adapters else None
        sequence = Sequence(prompt, min(wanted, room), adapter, optional(body, "cache_salt", str) or "")
        return Generation(name, sequence, ends_naturally=limit is None and wanted <= room)

    def _room_for_reply(self, tokens: int, limit: int | None) -> int:
        context = self.settings.context_tokens
        if not tokens:
            raise ApiError(400, "The prompt cannot be empty.", "prompt")
        if tokens + (1 if limit is None else limit) > context:
            raise ApiError(
                400,
                f"This model's maximum context length is {context} tokens. However, you requested "
                f"{limit or 0} output tokens and your prompt contains {tokens} input tokens. Please reduce "
                f"the length of the input prompt. (parameter=input_tokens, value={tokens})",
                "input_tokens",
            )
        return context - tokens

    def start(self, generation: Generation) -> None:
        self.engine.add(generation.sequence)
        if self.stopping:
            self.stop()
        else:
            self._resume()

    @contextmanager
    def running(self, *generations: Generation) -> Iterator[None]:
        """Leaving early, as a handler does when its client disconnects, aborts the work."""
        for generation in generations:
            self.start(generation)
        try:
            yield
        finally:
            for generation in generations:
                self.engine.abort(generation.sequence)

    def sleep(self, level: int) -> None:
        """Ends what is in progress and drops the cache. Requests that come later wait for `wake`."""
        self.sleep_level = level
        self._halt(Ending.ABORTED)
        self.engine.cache.clear_idle()

    def wake(self) -> None:
        self.sleep_level = 0
        self._resume()

    def stop(self) -> None:
        self.stopping = True
        self._halt(Ending.KILLED if self.settings.on_sigterm == "kill" else Ending.ABORTED)

    def _halt(self, ending: Ending) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._step_ends = None
        for sequence in self.engine.queued + self.engine.running:
            self.engine.abort(sequence, ending)

    def _resume(self) -> None:
        if self._timer is None and not self.sleep_level:
            self._timer = asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        now = time.monotonic()
        clock = now if self._step_ends is None else max(self._step_ends, now - _MAX_LAG)
        for _ in range(_MAX_STEPS_AT_ONCE):
            if self._step_ends is not None:
                self.engine.end_step()
            seconds = self.engine.begin_step()
            if seconds is None:
                self._timer = None
                self._step_ends = None
                return
            clock += seconds
            self._step_ends = clock
            if clock > now:
                break
        self._timer = asyncio.get_running_loop().call_later(max(0, clock - now), self._advance)
