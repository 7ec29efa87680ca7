"""The timing model: continuous batching with chunked prefill. It has no I/O and no clock.

The caller alternates `begin_step`, which says how long the step takes, and `end_step`. Unlike vLLM,
a request reserves the KV blocks of its whole reply on admission, so none is ever preempted.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash

from llmproxy.sim.cache import BlockCache, chain_hashes
from llmproxy.sim.settings import SimSettings
from llmproxy.sim.tokens import TOKEN_BYTES, count_tokens, reply_text

# Seconds. A step reads the weights once, computes each token, and reads the KV of each decoding request.
_STEP = 0.007
_PER_TOKEN = 55e-6
_PER_KV_TOKEN_READ = 0.05e-6
_PER_PREFILL_ATTENTION_PAIR = 1.5e-9
_LORA_LOAD = 0.15


@dataclass(eq=False, slots=True)
class Sequence:
    prompt: bytes
    max_tokens: int
    adapter: str | None = None
    cache_salt: str = ""
    # Called at the first token, then for each event's worth of tokens, and at the end.
    notify: Callable[[], None] = lambda: None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    finished: bool = False
    aborted: bool = False
    hashes: list[int] = field(default_factory=list)
    filled_blocks: int = 0
    total_blocks: int = 0


@dataclass
class Totals:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    completed: int = 0
    aborted: int = 0


class Engine:
    def __init__(self, settings: SimSettings) -> None:
        self._settings = settings
        self.cache = BlockCache(settings.kv_blocks)
        self.totals = Totals()
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._decoding: list[Sequence] = []
        self._prefilling: list[tuple[Sequence, int]] = []
        # Adapters in GPU slots, the least recently used first.
        self._slots: list[str] = []
        self._adapter_users: Counter[str] = Counter()
        # Spares matching the queue's head against a full cache on every step.
        self._out_of_blocks = False

    def add(self, sequence: Sequence) -> None:
        size = self._settings.block_size
        sequence.prompt_tokens = count_tokens(sequence.prompt)
        sequence.total_blocks = -(-(sequence.prompt_tokens + sequence.max_tokens) // size)
        # The reply is known beforehand, and its blocks serve the conversation's next turn.
        text = sequence.prompt + reply_text(0, sequence.max_tokens).encode()
        root = xxhash.xxh3_64_intdigest(repr((sequence.adapter, sequence.cache_salt)).encode())
        sequence.hashes = chain_hashes(text, size * TOKEN_BYTES, root)
        self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finished:
            return
        sequence.aborted = True
        self.totals.aborted += 1
        self._finish(sequence)

    def begin_step(self) -> float | None:
        """Forms the next batch and gives its duration in seconds, or None when there is no work."""
        self._decoding = [sequence for sequence in self.running if sequence.output_tokens]
        self._prefilling = []
        kv_read = sum([sequence.prompt_tokens + sequence.output_tokens for sequence in self._decoding])
        seconds = _STEP + len(self._decoding) * _PER_TOKEN + kv_read * _PER_KV_TOKEN_READ
        budget = self._settings.max_num_batched_tokens - len(self._decoding)
        unfinished = [sequence for sequence in self.running if not sequence.output_tokens]
        while budget > 0 and (sequence := unfinished.pop(0) if unfinished else self._admit()):
            chunk = min(budget, sequence.prompt_tokens - sequence.computed_tokens)
            budget -= chunk
            self._prefilling.append((sequence, chunk))
            attended = sequence.computed_tokens + chunk / 2
            seconds += chunk * (_PER_TOKEN + attended * _PER_PREFILL_ATTENTION_PAIR)
            seconds += self._load_adapter(sequence.adapter)
        return seconds / self._settings.speed if self.running else None

    def end_step(self) -> None:
        for sequence, chunk in self._prefilling:
            if sequence.finished:
                continue
            sequence.computed_tokens += chunk
            self._fill(sequence)
            if sequence.computed_tokens == sequence.prompt_tokens:
                self.totals.prompt_tokens += sequence.prompt_tokens
                self._decoding.append(sequence)
        per_event = self._settings.tokens_per_event
        for sequence in self._decoding:
            if sequence.finished:
                continue
            # Pooling requests ask for no tokens and end with their prefill.
            if sequence.max_tokens:
                sequence.output_tokens += 1
                self.totals.generation_tokens += 1
            if sequence.output_tokens == sequence.max_tokens:
                self.totals.completed += 1
                self._finish(sequence)
            elif (sequence.output_tokens - 1) % per_event == 0:
                sequence.notify()

    def _admit(self) -> Sequence | None:
        if not self.waiting or self._out_of_blocks or len(self.running) >= self._settings.max_num_seqs:
            return None
        sequence = next((each for each in self.waiting if self._has_slot(each.adapter)), None)
        if sequence is None:
            return None
        size = self._settings.block_size
        # The last prompt token is always computed, since it yields the first output token.
        reusable = sequence.hashes[: (sequence.prompt_tokens - 1) // size]
        hits = self.cache.acquire(reusable, sequence.total_blocks)
        if hits is None:
            self._out_of_blocks = True
            return None
        sequence.filled_blocks = hits
        sequence.cached_tokens = sequence.computed_tokens = hits * size
        self.totals.cache_queries += sequence.prompt_tokens
        self.totals.cache_hits += sequence.cached_tokens
        if sequence.adapter:
            self._adapter_users[sequence.adapter] += 1
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return sequence

    def _has_slot(self, adapter: str | None) -> bool:
        in_use = self._adapter_users
        return adapter is None or adapter in in_use or len(in_use) < self._settings.max_loras

    def _load_adapter(self, adapter: str | None) -> float:
        if adapter is None:
            return 0
        loaded = adapter in self._slots
        if loaded:
            self._slots.remove(adapter)
        elif len(self._slots) == self._settings.max_loras:
            self._slots.remove(next(name for name in self._slots if name not in self._adapter_users))
        self._slots.append(adapter)
        return 0 if loaded else _LORA_LOAD

    def _fill(self, sequence: Sequence) -> None:
        tokens = sequence.computed_tokens + sequence.output_tokens
        blocks = sequence.hashes[sequence.filled_blocks : tokens // self._settings.block_size]
        self.cache.fill(blocks)
        sequence.filled_blocks += len(blocks)

    def _finish(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._fill(sequence)
            self.cache.release(sequence.hashes[: sequence.filled_blocks], sequence.total_blocks)
            if sequence.adapter:
                self._adapter_users -= Counter([sequence.adapter])
        else:
            self.waiting.remove(sequence)
        self._out_of_blocks = False
        sequence.finished = True
        sequence.notify()
