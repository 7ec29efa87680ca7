"""The served model: its names, its limits, and its ranks."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llmproxy.sim.bodies import Body, optional
from llmproxy.sim.engine import Engine
from llmproxy.sim.errors import ApiError, GenerationError
from llmproxy.sim.generation import Generation
from llmproxy.sim.hints import Hints
from llmproxy.sim.rank import Rank
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.text import tokens_to_natural_end
from llmproxy.sim.tokens import count_tokens
from llmproxy.sim.transfer.connectors import Leg, PrefillLeg, connector_for
from llmproxy.sim.transfer.legs import Legs

_NO_HINTS = Hints()
_CACHE_SALT = re.compile(r"[^@/\\\0]{1,128}")


class Model:
    def __init__(self, settings: SimSettings) -> None:
        self.settings = settings
        self.ranks = [Rank(settings, index) for index in range(settings.ranks)]
        connector = connector_for(settings)
        self.legs = Legs(settings, connector, self.ranks) if connector else None
        self.adapters = {name: f"/adapters/{name}" for name in settings.loras}
        self.started = time.time()
        self.sleep_level = 0
        self.stopping = False
        # The search for the least loaded rank starts here, so that ties go to each in turn.
        self._next_rank = 0

    @property
    def engine(self) -> Engine:
        """This is the first rank's engine, which is the only one on most servers."""
        return self.ranks[0].engine

    def resolve(self, body: Body) -> str:
        name = optional(body, "model", str) or self.settings.model
        if name != self.settings.model and name not in self.adapters:
            raise ApiError(
                404, f"The model `{name}` does not exist. Valid aliases: {self.settings.model}.", "model"
            )
        return name

    def prepare(self, body: Body, prompt: bytes, limit: int | None, hints: Hints = _NO_HINTS) -> Generation:
        """Checks a request, and chooses its rank. Nothing runs before `start`."""
        min_tokens = _min_tokens(body, limit)
        salt = _cache_salt(body)
        leg = self.legs.connector.leg(body) if self.legs else None
        try:
            name = self.resolve(body)
            room = self._room_for_reply(count_tokens(prompt), limit)
        except ApiError:
            if self.legs:
                self.legs.refuse(leg)
            raise
        if limit is None:
            wanted = max(min_tokens, tokens_to_natural_end(prompt, self.settings.reply_tokens - 1)) + 1
        else:
            wanted = limit
        adapter = name if name in self.adapters else None
        sequence = Sequence(prompt, min(wanted, room), adapter, salt)
        sequence.adapter_path = self.adapters.get(name, "")
        sequence.stops = limit is None and wanted <= room
        sequence.session_id = hints.session_id
        sequence.full_report = hints.full_report
        rank = self._choose_rank(hints.rank, leg)
        generation = Generation(name, sequence, rank)
        generation.leg = leg
        if hints.rank is not None and not 0 <= hints.rank < len(self.ranks):
            message = f"data_parallel_rank {hints.rank} is out of range [0, {len(self.ranks)})."
            generation.refusal = GenerationError(400, message)
        return generation

    def _choose_rank(self, asked: int | None, leg: Leg | None) -> Rank:
        if isinstance(leg, PrefillLeg) and leg.room is not None:
            return self.ranks[leg.room % len(self.ranks)]
        if asked is not None and 0 <= asked < len(self.ranks):
            return self.ranks[asked]
        in_turn = self.ranks[self._next_rank :] + self.ranks[: self._next_rank]
        self._next_rank = (self._next_rank + 1) % len(self.ranks)
        return min(in_turn, key=lambda rank: rank.load)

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
        if generation.refusal:
            generation.sequence.ending = Ending.ABORTED
            if self.legs:
                self.legs.refuse(generation.leg)
            return
        if self.legs and generation.leg:
            self.legs.begin(generation, generation.leg)
        generation.rank.add(generation.sequence)
        if self.stopping:
            self.stop()

    @contextmanager
    def running(self, *generations: Generation) -> Iterator[None]:
        """Leaving early, as a handler does when its client disconnects, aborts the work."""
        for generation in generations:
            self.start(generation)
        try:
            yield
        finally:
            for generation in generations:
                generation.rank.abort(generation.sequence)

    def abort_all(self) -> int:
        """Gives how many requests it ended."""
        found = [(rank, each) for rank in self.ranks for each in rank.engine.queued + rank.engine.running]
        for rank, sequence in found:
            rank.abort(sequence)
        return len(found)

    def sleep(self, level: int) -> None:
        """Ends what is in progress and drops the cache. Requests that come later wait for `wake`."""
        self.sleep_level = level
        for rank in self.ranks:
            rank.halt(Ending.ABORTED)
            rank.engine.reset_cache()

    def wake(self) -> None:
        self.sleep_level = 0
        for rank in self.ranks:
            rank.resume()

    def stop(self) -> None:
        self.stopping = True
        for rank in self.ranks:
            rank.halt(Ending.KILLED if self.settings.on_sigterm == "kill" else Ending.ABORTED)


def _min_tokens(body: Body, limit: int | None) -> int:
    least = optional(body, "min_tokens", int) or 0
    if least < 0:
        raise ApiError(400, f"min_tokens must be greater than or equal to 0, got {least}.")
    if limit is not None and least > limit:
        raise ApiError(400, f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
    return least


def _cache_salt(body: Body) -> str:
    salt = optional(body, "cache_salt", str)
    if salt is not None and not _CACHE_SALT.fullmatch(salt):
        message = "Parameter 'cache_salt' must have 1 to 128 characters, and no '@', '/', backslash or NUL."
        raise ApiError(400, message, "cache_salt")
    return salt or ""
