"""vLLM's scheduler: continuous batching, chunked prefill, preemption and offloading. It has no I/O.

The caller keeps the time. It alternates `begin_step`, which says how long the step takes, and `end_step`,
and may add or abort requests at any point between them.
"""

from dataclasses import dataclass

import xxhash

from llmproxy.sim import timing
from llmproxy.sim.adapters import AdapterSlots
from llmproxy.sim.cache import BlockCache, chain_hashes
from llmproxy.sim.offload import OffloadCache
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.text import generate
from llmproxy.sim.tokens import TOKEN_BYTES, count_tokens


@dataclass
class Totals:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    offload_queries: int = 0
    offload_hits: int = 0
    preemptions: int = 0
    completed: int = 0
    aborted: int = 0


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self._settings = settings
        self._block_size = settings.block_size
        self.cache = BlockCache(settings.kv_blocks)
        self._offload = OffloadCache(settings.offload_blocks) if settings.offload_blocks else None
        self._adapters = AdapterSlots(settings.max_loras)
        self.totals = Totals()
        self.waiting: list[Sequence] = []
        # These requests hold their blocks while they load from the offload tier, until the time given.
        self.loading: dict[Sequence, float] = {}
        # The oldest admission comes first.
        self.running: list[Sequence] = []
        # These requests get a token when the current step ends.
        self._sampling: list[Sequence] = []
        # This is the sum of all steps so far, before `speed` divides them.
        self._clock = 0.0
        # This flag spares matching the head of the queue against a full cache at every step.
        self._out_of_blocks = False

    @property
    def queued(self) -> list[Sequence]:
        """vLLM reports a request that is loading as waiting."""
        return [*self.loading, *self.waiting]

    def add(self, sequence: Sequence) -> None:
        """The prompt and the reply together must fit in the cache."""
        sequence.prompt_tokens = count_tokens(sequence.prompt)
        sequence.reply = generate(sequence.prompt, sequence.max_tokens)
        root = xxhash.xxh3_64_intdigest(repr((sequence.adapter, sequence.cache_salt)).encode())
        # The reply's blocks are hashed too, since they serve the conversation's next turn.
        sequence.hashes = chain_hashes(sequence.prompt + sequence.reply, self._block_size * TOKEN_BYTES, root)
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence, ending: Ending = Ending.ABORTED) -> None:
        if sequence.finished:
            return
        if sequence in self._sampling:
            self._sampling.remove(sequence)
        self.totals.aborted += 1
        self._finish(sequence, ending)

    def begin_step(self) -> float | None:
        """Forms the next batch and gives its duration in seconds, or None when there is no work."""
        if not (self.running or self.loading or self.waiting):
            return None
        started = self._clock
        preemptions = self.totals.preemptions
        self._finish_loads()
        self._clock += timing.STEP
        budget = self._schedule_running(self._settings.max_num_batched_tokens)
        # A step that had to preempt admits nothing, since memory is short already.
        if self.totals.preemptions == preemptions:
            self._schedule_waiting(budget, started)
        return (self._clock - started) / self._settings.speed

    def end_step(self) -> None:
        per_event = self._settings.tokens_per_event
        sampled = self._sampling
        self._sampling = []
        for sequence in sampled:
            if not sequence.output_tokens:
                self.totals.prompt_tokens += sequence.prompt_tokens
            # Pooling requests ask for no tokens and end with their prefill.
            if sequence.max_tokens:
                sequence.output_tokens += 1
                self.totals.generation_tokens += 1
            if sequence.output_tokens == sequence.max_tokens:
                self.totals.completed += 1
                self._finish(sequence, Ending.COMPLETED)
            elif (sequence.output_tokens - 1) % per_event == 0:
                sequence.notify()

    def _finish_loads(self) -> None:
        for sequence in [each for each, ready_at in self.loading.items() if ready_at <= self._clock]:
            del self.loading[sequence]
            self.running.append(sequence)
            self._out_of_blocks = False

    def _schedule_running(self, budget: int) -> int:
        """Gives what is left of the step's budget of tokens."""
        decoding = 0
        context_tokens = 0
        # Preemption takes from the end of the list, so it only removes requests that are yet to be visited.
        for sequence in self.running:
            if not budget:
                break
            if not sequence.decoding:
                budget -= self._prefill(sequence, budget)
                continue
            computed = sequence.computed_tokens
            # A decoding request needs memory only when its last block is full.
            if computed % self._block_size == 0 and not self._allocate(sequence, computed + 1):
                break
            sequence.computed_tokens = computed + 1
            self._sampling.append(sequence)
            budget -= 1
            decoding += 1
            context_tokens += computed
        self._clock += timing.decode_seconds(decoding, context_tokens)
        return budget

    def _schedule_waiting(self, budget: int, now: float) -> None:
        while budget and (sequence := self._next_waiting()):
            # The last token is always computed, since it yields the next one.
            reusable = sequence.hashes[: (sequence.total_tokens - 1) // self._block_size]
            hits = self.cache.acquire(reusable, self._blocks_for(sequence.total_tokens))
            if hits is None:
                self._out_of_blocks = True
                return
            offload_hits = self._offload.match(reusable[hits:]) if self._offload else 0
            self._admit(sequence, hits, offload_hits)
            if offload_hits:
                self._start_load(sequence, offload_hits, now)
            else:
                self.running.append(sequence)
                budget -= self._prefill(sequence, budget)

    def _next_waiting(self) -> Sequence | None:
        if self._out_of_blocks or len(self.running) + len(self.loading) >= self._settings.max_num_seqs:
            return None
        return next((each for each in self.waiting if self._adapters.has_room_for(each.adapter)), None)

    def _admit(self, sequence: Sequence, hits: int, offload_hits: int) -> None:
        self.waiting.remove(sequence)
        if self._adapters.acquire(sequence.adapter):
            self._clock += timing.ADAPTER_LOAD
        sequence.allocated_blocks = hits
        sequence.filled_blocks = hits
        sequence.computed_tokens = (hits + offload_hits) * self._block_size
        # vLLM leaves a preempted request's second lookup out of its counters and out of the usage.
        if sequence.preemptions:
            return
        sequence.cached_tokens = sequence.computed_tokens
        self.totals.cache_queries += sequence.prompt_tokens
        self.totals.cache_hits += hits * self._block_size
        if self._offload:
            self.totals.offload_queries += sequence.prompt_tokens - hits * self._block_size
            self.totals.offload_hits += offload_hits * self._block_size

    def _start_load(self, sequence: Sequence, blocks: int, now: float) -> None:
        """Transfers go one after another, and the batch does not wait for them."""
        # Room for the whole prompt is taken now, so that it is still there when the transfer ends.
        needed = self._blocks_for(sequence.total_tokens)
        self.cache.reserve(needed - sequence.allocated_blocks)
        sequence.allocated_blocks = needed
        link_free_at = max([now, *self.loading.values()])
        self.loading[sequence] = link_free_at + timing.transfer_seconds(blocks * self._block_size)

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        """Schedules a chunk of the prompt, or of all that a preemption lost, and gives its length."""
        chunk = min(budget, sequence.total_tokens - sequence.computed_tokens)
        if not self._allocate(sequence, sequence.computed_tokens + chunk):
            return 0
        self._clock += timing.prefill_seconds(chunk, sequence.computed_tokens)
        sequence.computed_tokens += chunk
        if sequence.computed_tokens == sequence.total_tokens:
            sequence.decoding = True
            self._sampling.append(sequence)
            if self._offload:
                # By default vLLM offloads the blocks of prompts only.
                self._offload.store(sequence.hashes[: sequence.prompt_tokens // self._block_size])
        return chunk

    def _allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for a request's first `tokens`. Gives False if that preempted the request itself."""
        missing = max(0, self._blocks_for(tokens) - sequence.allocated_blocks)
        while missing > self.cache.free:
            newest = self.running.pop()
            self._preempt(newest)
            if newest is sequence:
                return False
        self.cache.reserve(missing)
        sequence.allocated_blocks += missing
        self._fill(sequence, tokens)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """The request keeps its output, and computes again whatever is evicted before it runs next."""
        self._release(sequence)
        sequence.preemptions += 1
        self.totals.preemptions += 1
        self.waiting.insert(0, sequence)

    def _finish(self, sequence: Sequence, ending: Ending) -> None:
        if sequence in self.loading:
            del self.loading[sequence]
            self._release(sequence)
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
            self._out_of_blocks = False
        sequence.ending = ending
        # A stored response outlives its run, and need not keep these.
        sequence.hashes = []
        sequence.notify()

    def _fill(self, sequence: Sequence, tokens: int) -> None:
        blocks = sequence.hashes[sequence.filled_blocks : tokens // self._block_size]
        self.cache.fill(blocks)
        sequence.filled_blocks += len(blocks)

    def _release(self, sequence: Sequence) -> None:
        if sequence.decoding:
            self._fill(sequence, sequence.computed_tokens)
        self.cache.release(sequence.hashes[: sequence.filled_blocks], sequence.allocated_blocks)
        self._adapters.release(sequence.adapter)
        sequence.computed_tokens = 0
        sequence.allocated_blocks = 0
        sequence.filled_blocks = 0
        sequence.decoding = False
        self._out_of_blocks = False

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
