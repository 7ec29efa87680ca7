"""vLLM's scheduler: continuous batching, chunked prefill, preemption and offloading. It has no I/O.

The caller keeps the time. It alternates `begin_step`, which says how long the step takes, and `end_step`,
and may add or abort requests at any point between them.
"""

from dataclasses import dataclass

import xxhash

from llmproxy.sim import timing
from llmproxy.sim.adapters import AdapterSlots
from llmproxy.sim.cache import Block, BlockCache, chain_hashes
from llmproxy.sim.events import EventLog
from llmproxy.sim.offload import OffloadCache
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.text import generate
from llmproxy.sim.tokens import STOP, TOKEN_BYTES, count_tokens


@dataclass
class Totals:
    prompt_tokens: int = 0
    # These are the prompt tokens that were not computed here.
    local_tokens: int = 0
    external_tokens: int = 0
    generation_tokens: int = 0
    first_tokens: int = 0
    seconds_between_tokens: float = 0  # This is summed over all requests.
    cache_queries: int = 0
    cache_hits: int = 0
    # vLLM counts reads from a prefill server together with those from the offload tier.
    offload_queries: int = 0
    offload_hits: int = 0
    preemptions: int = 0
    completed: int = 0
    stopped: int = 0  # These are the completed requests that ended with the stop token.
    aborted: int = 0
    failed: int = 0


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self._settings = settings
        self._block_size = settings.block_size
        self.cache = BlockCache(settings.kv_blocks)
        self._offload = OffloadCache(settings.offload_blocks) if settings.offload_blocks else None
        self._adapters = AdapterSlots(settings.max_loras)
        self.totals = Totals()
        self.events = EventLog(settings.block_size) if settings.kv_events else None
        self.waiting: list[Sequence] = []
        # These requests hold their blocks while they load from the offload tier, until the time given.
        self.loading: dict[Sequence, float] = {}
        # These requests hold their blocks while they read from a prefill server.
        self.receiving: list[Sequence] = []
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
        return [*self.loading, *self.receiving, *self.waiting]

    def add(self, sequence: Sequence) -> None:
        """The prompt and the reply together must fit in the cache."""
        sequence.prompt_tokens = count_tokens(sequence.prompt)
        words = generate(sequence.prompt, sequence.max_tokens - sequence.stops)
        sequence.reply = words + STOP if sequence.stops else words
        self._hash(sequence)
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence, ending: Ending = Ending.ABORTED) -> None:
        if sequence.finished:
            return
        if sequence in self._sampling:
            self._sampling.remove(sequence)
        if ending is Ending.TRANSFER_FAILED:
            self.totals.failed += 1
        else:
            self.totals.aborted += 1
        self._finish(sequence, ending)

    def receive(self, sequence: Sequence, *, intact: bool) -> None:
        """Ends a decode leg's transfer. The engine cannot tell wrong blocks, and caches them like any."""
        if not intact:
            self._garble(sequence)
        sequence.computed_tokens = sequence.prompt_tokens - 1
        self.receiving.remove(sequence)
        self.running.append(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Lets a decode leg whose transfer failed compute its prompt here."""
        sequence.external_tokens = 0
        self.receiving.remove(sequence)
        self.running.append(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees a request's blocks. The caller does this only for a prefill leg that has ended."""
        self.cache.release(sequence.blocks, sequence.allocated_blocks)
        sequence.computed_tokens = 0
        sequence.allocated_blocks = 0
        sequence.blocks = []
        self._out_of_blocks = False

    def reset_cache(self) -> bool:
        """Gives False, and changes nothing, while any block is in use."""
        cleared = self.cache.clear()
        if cleared and self.events:
            self.events.cleared()
        return cleared

    def begin_step(self) -> float | None:
        """Forms the next batch and gives its duration in seconds, or None when nothing can run."""
        if not (self.running or self.loading or self._next_waiting()):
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
        now = self._clock / self._settings.speed
        sampled = self._sampling
        self._sampling = []
        for sequence in sampled:
            if sequence.output_tokens:
                self.totals.seconds_between_tokens += now - sequence.last_token_at
            else:
                self.totals.first_tokens += 1
                self.totals.prompt_tokens += sequence.prompt_tokens
                self.totals.local_tokens += sequence.local_tokens
                self.totals.external_tokens += sequence.external_tokens
            sequence.last_token_at = now
            # Pooling requests ask for no tokens and end with their prefill.
            if sequence.max_tokens:
                sequence.output_tokens += 1
                self.totals.generation_tokens += 1
            if sequence.output_tokens == sequence.max_tokens:
                self.totals.completed += 1
                self.totals.stopped += sequence.stops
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
            self._admit(sequence, hits)
            if sequence.on_allocated and not sequence.preemptions:
                self._start_receiving(sequence)
                sequence.on_allocated()
            elif offload_hits := self._match_offloaded(sequence, reusable[len(hits) :]):
                self._start_load(sequence, offload_hits, now)
            else:
                self.running.append(sequence)
                budget -= self._prefill(sequence, budget)

    def _next_waiting(self) -> Sequence | None:
        admitted = len(self.running) + len(self.loading) + len(self.receiving)
        if self._out_of_blocks or admitted >= self._settings.max_num_seqs:
            return None
        ready = (each for each in self.waiting if not each.blocked)
        return next((each for each in ready if self._adapters.has_room_for(each.adapter)), None)

    def _admit(self, sequence: Sequence, hits: list[Block]) -> None:
        self.waiting.remove(sequence)
        if self._adapters.acquire(sequence.adapter):
            self._clock += timing.ADAPTER_LOAD
        sequence.allocated_blocks = len(hits)
        sequence.blocks = hits
        sequence.computed_tokens = len(hits) * self._block_size
        if self.events and sequence.full_report:
            self.events.stored(sequence, 0, len(hits))
        if any(block.garbled for block in hits):
            self._garble(sequence)
        # vLLM leaves a preempted request's second lookup out of its counters and out of the usage.
        if not sequence.preemptions:
            sequence.local_tokens = sequence.computed_tokens
            self.totals.cache_queries += sequence.prompt_tokens
            self.totals.cache_hits += sequence.local_tokens

    def _match_offloaded(self, sequence: Sequence, hashes: list[int]) -> int:
        if not self._offload:
            return 0
        hits = self._offload.match(hashes)
        if not sequence.preemptions:
            self._count_external(sequence, hits * self._block_size)
        return hits

    def _count_external(self, sequence: Sequence, tokens: int) -> None:
        sequence.external_tokens = tokens
        self.totals.offload_queries += sequence.prompt_tokens - sequence.local_tokens
        self.totals.offload_hits += tokens

    def _start_receiving(self, sequence: Sequence) -> None:
        self._reserve(sequence, self._blocks_for(sequence.total_tokens) - sequence.allocated_blocks)
        self._count_external(sequence, sequence.prompt_tokens - sequence.local_tokens)
        self.receiving.append(sequence)

    def _start_load(self, sequence: Sequence, blocks: int, now: float) -> None:
        """Transfers go one after another, and the batch does not wait for them."""
        # Room for the whole prompt is taken now, so that it is still there when the transfer ends.
        self._reserve(sequence, self._blocks_for(sequence.total_tokens) - sequence.allocated_blocks)
        sequence.computed_tokens += blocks * self._block_size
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
            self._offload_prompt(sequence)
        return chunk

    def _offload_prompt(self, sequence: Sequence) -> None:
        """By default vLLM offloads the blocks of prompts only."""
        if not self._offload:
            return
        stored, evicted = self._offload.store(sequence.hashes[: sequence.prompt_tokens // self._block_size])
        if self.events:
            self.events.offloaded(stored, evicted)

    def _allocate(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for a request's first `tokens`. Gives False if that preempted the request itself."""
        missing = max(0, self._blocks_for(tokens) - sequence.allocated_blocks)
        while missing > self.cache.free:
            newest = self.running.pop()
            self._preempt(newest)
            if newest is sequence:
                return False
        self._reserve(sequence, missing)
        self._fill(sequence, tokens)
        return True

    def _reserve(self, sequence: Sequence, blocks: int) -> None:
        evicted = self.cache.reserve(blocks)
        if self.events:
            self.events.evicted(evicted)
        sequence.allocated_blocks += blocks

    def _preempt(self, sequence: Sequence) -> None:
        """The request keeps its output, and computes again whatever is evicted before it runs next."""
        self._stop(sequence)
        self.release(sequence)
        sequence.preemptions += 1
        self.totals.preemptions += 1
        self.waiting.insert(0, sequence)

    def _finish(self, sequence: Sequence, ending: Ending) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._leave_batch(sequence)
            self._stop(sequence)
        if ending is Ending.COMPLETED and sequence.on_prefilled:
            sequence.on_prefilled()
        else:
            self.release(sequence)
        sequence.ending = ending
        # A stored response outlives its run, and need not keep these.
        sequence.hashes = []
        sequence.on_finished()
        sequence.notify()

    def _leave_batch(self, sequence: Sequence) -> None:
        if sequence in self.loading:
            del self.loading[sequence]
        elif sequence in self.receiving:
            self.receiving.remove(sequence)
        else:
            self.running.remove(sequence)

    def _stop(self, sequence: Sequence) -> None:
        if sequence.decoding:
            self._fill(sequence, sequence.computed_tokens)
        sequence.decoding = False
        self._adapters.release(sequence.adapter)

    def _fill(self, sequence: Sequence, tokens: int) -> None:
        start = len(sequence.blocks)
        end = tokens // self._block_size
        sequence.blocks += self.cache.fill(sequence.hashes[start:end], garbled=sequence.garbled)
        if self.events:
            self.events.stored(sequence, start, end)

    def _garble(self, sequence: Sequence) -> None:
        """The rest of the reply has its case swapped, so that every token of it is plainly wrong."""
        if not sequence.garbled:
            sequence.garbled = True
            sent = sequence.output_tokens * TOKEN_BYTES
            rest = sequence.reply[sent:].swapcase().replace(STOP.swapcase(), STOP)
            sequence.reply = sequence.reply[:sent] + rest
            self._hash(sequence)

    def _hash(self, sequence: Sequence) -> None:
        owner = (sequence.adapter, sequence.adapter_path, sequence.cache_salt)
        root = xxhash.xxh3_64_intdigest(repr(owner).encode())
        # The reply's blocks are hashed too, since they serve the conversation's next turn.
        sequence.hashes = chain_hashes(sequence.prompt + sequence.reply, self._block_size * TOKEN_BYTES, root)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
