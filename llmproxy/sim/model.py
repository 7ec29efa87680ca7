"""The served model: its names, its limits, and the engine run against the clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from llmproxy.sim.bodies import Body, optional
from llmproxy.sim.engine import Engine, Sequence
from llmproxy.sim.errors import ApiError
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import count_tokens, reply_text

# Late timers are made up for, so that a busy machine does not slow the model, but a frozen process
# does not wake to find its work done.
_MAX_LAG = 0.25
_MAX_STEPS_AT_ONCE = 256


class Generation:
    """One request's passage through the engine."""

    def __init__(self, model: str, sequence: Sequence, *, limited: bool) -> None:
        self.model = model
        self.sequence = sequence
        self._limited = limited
        self._progress = asyncio.Event()
        sequence.notify = self._progress.set

    @property
    def text(self) -> str:
        return reply_text(0, self.sequence.output_tokens)

    @property
    def finish_reason(self) -> str:
        return "abort" if self.sequence.aborted else "length" if self._limited else "stop"

    async def pieces(self, tokens: int) -> AsyncIterator[tuple[str, bool]]:
        """Yields each event's text, and whether it is the last. The last of an aborted reply is empty."""
        sequence, sent = self.sequence, 0
        while True:
            await self._progress.wait()
            self._progress.clear()
            while sent < sequence.output_tokens:
                start, sent = sent, min(sent + tokens if sent else 1, sequence.output_tokens)
                yield reply_text(start, sent), sent == sequence.max_tokens
            if sequence.aborted:
                yield "", True
            if sequence.finished:
                return

    async def wait(self) -> None:
        while not self.sequence.finished:
            await self._progress.wait()
            self._progress.clear()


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

    def prepare(self, body: Body, prompt: bytes, limit: int | None) -> Generation:
        """Checks a request. Nothing runs before `start`."""
        name = self.resolve(body)
        tokens, context = count_tokens(prompt), self.settings.context_tokens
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
        length = min(self.settings.reply_tokens, context - tokens) if limit is None else limit
        adapter = name if name in self.adapters else None
        sequence = Sequence(prompt, length, adapter, optional(body, "cache_salt", str) or "")
        return Generation(name, sequence, limited=limit is not None)

    def start(self, generation: Generation) -> None:
        self.engine.add(generation.sequence)
        if self.stopping:
            self.engine.abort(generation.sequence)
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
        self._halt()
        self.engine.cache.clear_idle()

    def wake(self) -> None:
        self.sleep_level = 0
        self._resume()

    def stop(self) -> None:
        self.stopping = True
        self._halt()

    def _halt(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._step_ends = None
        for sequence in self.engine.queued + self.engine.running:
            self.engine.abort(sequence)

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
                self._timer = self._step_ends = None
                return
            self._step_ends = clock = clock + seconds
            if clock > now:
                break
        self._timer = asyncio.get_running_loop().call_later(max(0, clock - now), self._advance)
