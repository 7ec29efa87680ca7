"""A model of one inference engine: continuous batching, chunked prefill and a prefix cache. It has no I/O.

Unlike `llmproxy.sim`, it makes no text, and takes all the steps between two changes of its batch at once. So
a request costs the same to simulate however long its reply is.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from llmproxy.planning.plan.cache import Cache, Caching
from llmproxy.planning.plan.prompts import Blocks, tokens_up_to


class Timing(NamedTuple):
    """What work costs, in seconds."""

    # A step takes the sum of these five.
    step: float
    prefill_token: float
    attention_pair: float  # For each token of a prompt, and each token before it.
    decode_sequence: float
    context_token: float  # For each token that a decoding sequence has so far.
    # These two delay a request on its way, and keep no other waiting: the network, parsing and tokenizing.
    request: float = 0.0
    prompt_token: float = 0.0

    def prefill(self, tokens: float, before: float) -> float:
        return tokens * (self.prefill_token + (before + tokens / 2) * self.attention_pair)

    def delay(self, prompt_tokens: int) -> float:
        return self.request + prompt_tokens * self.prompt_token


class EngineModel(NamedTuple):
    timing: Timing
    caching: Caching
    kv_tokens: float  # What running requests can use.
    batch_tokens: int = 2048
    batch_sequences: int = 256


@dataclass(eq=False, slots=True)
class Job:
    blocks: Blocks
    output: int  # Of each sequence.
    on_first_token: Callable[["Job"], None]
    on_end: Callable[["Job"], None]
    sequences: int = 1
    cached: int = 0  # The engine raises it to what it finds in its cache.
    computed: int = 0

    @property
    def prompt(self) -> int:
        return tokens_up_to(self.blocks[-1])

    @property
    def reserved(self) -> int:
        """Replies grow, and on average a running one has half of its tokens."""
        return self.output * self.sequences // 2


class Engine:
    """Its caller keeps the time, and calls `advance` at `due`."""

    def __init__(self, model: EngineModel) -> None:
        self.due = math.inf
        self.waiting: deque[Job] = deque()
        self.running = 0  # In sequences.
        self.cache = Cache(model.caching)
        self.queries = self.hits = 0  # In tokens.
        self._model = model
        self._prefilling: Job | None = None
        self._prefilled: list[Job] = []  # These get their first token at `due`.
        self._decoding: list[tuple[int, int, Job]] = []  # A heap, by the step that ends each.
        self._order = count()
        self._decoding_sequences = self._context = 0
        self._steps = 0
        # So many steps, each of this length, end at `due`.
        self._planned, self._step_seconds = 0, 0.0

    def add(self, job: Job, now: float) -> None:
        """It may bring `due` forward."""
        self.waiting.append(job)
        if not self._planned:
            self._plan(now)
        elif len(self.waiting) == 1:
            unbegun = min(int((self.due - now) / self._step_seconds), self._planned - 1)
            self._planned -= unbegun
            self.due -= unbegun * self._step_seconds

    def advance(self) -> None:
        self._steps += self._planned
        self._context += self._planned * self._decoding_sequences
        for job in self._prefilled:
            self._decoding_sequences += job.sequences
            self._context += job.prompt * job.sequences
            heapq.heappush(self._decoding, (self._steps + job.output - 1, next(self._order), job))
            job.on_first_token(job)
        self._prefilled.clear()
        while self._decoding and self._decoding[0][0] <= self._steps:
            job = heapq.heappop(self._decoding)[2]
            self.running -= job.sequences
            self._decoding_sequences -= job.sequences
            self._context -= (job.prompt + job.output - 1) * job.sequences
            self.cache.release(job.blocks, job.reserved, job.output * job.sequences)
            job.on_end(job)
        self._plan(self.due)

    def _plan(self, now: float) -> None:
        timing, sequences = self._model.timing, self._decoding_sequences
        seconds = self._prefill() if self._prefilling or self.waiting else None
        if seconds is None and not sequences:
            self._planned, self.due = 0, math.inf
            return
        self._planned = self._decoding[0][0] - self._steps if seconds is None else 1
        context = self._context + sequences * self._planned / 2
        decode = sequences * timing.decode_sequence + context * timing.context_token
        self._step_seconds = timing.step + decode + (seconds or 0)
        self.due = now + self._planned * self._step_seconds

    def _prefill(self) -> float | None:
        """Fills the next step with prompts, and gives what they take, or None if there is none to compute."""
        budget, seconds = max(self._model.batch_tokens - self._decoding_sequences, 1), None
        while budget and (job := self._prefilling or self._admit()):
            tokens = min(budget, job.prompt - job.computed)
            seconds = (seconds or 0.0) + self._model.timing.prefill(tokens, job.computed)
            budget -= tokens
            job.computed += tokens
            self._prefilling = job if job.computed < job.prompt else None
            if not self._prefilling:
                self._prefilled.append(job)
        return seconds

    def _admit(self) -> Job | None:
        if not self.waiting:
            return None
        job, model, cache = self.waiting[0], self._model, self.cache
        # An idle engine takes any request, since a real one has served it.
        if self.running and (
            self.running + job.sequences > model.batch_sequences
            or cache.used + cache.growth(job.blocks) + job.reserved > model.kv_tokens
        ):
            return None
        self.waiting.popleft()
        self.running += job.sequences
        job.computed = job.cached = max(job.cached, cache.acquire(job.blocks, job.reserved))
        self.queries += job.prompt
        self.hits += job.cached
        return job
