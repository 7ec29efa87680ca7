"""One request's load on one endpoint. It is counted at the pick, and released exactly once."""

from collections.abc import Collection, Sequence
from typing import Protocol

from llmproxy.config.schema import Criticality
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool

# A cache holds minutes of prompts, so after a request this short its blocks are as good as new.
_BRIEF = 1.0


class Work(Protocol):
    """What a lease must know of its request."""

    model: str
    key_name: str
    criticality: Criticality
    is_background: bool
    is_fallback: bool
    path: str
    blocks: Sequence[int]
    named_rank: int | None
    prompt_tokens: int
    sequences: int
    stream: bool


class Lease:
    def __init__(self, pool: Pool, engine: Endpoint, work: Work, now: float) -> None:
        endpoint = engine.server
        self.pool = pool
        self.endpoint = endpoint
        self.engine = engine  # One of the endpoint's ranks, or else the endpoint itself.
        self.pinned_rank = engine.rank if work.named_rank is None else None  # The rank that we ask for.
        self.model = work.model
        self.key_name = work.key_name
        self.criticality = work.criticality
        self._is_background = work.is_background
        self.is_for_adapter = endpoint.has_adapter(work.model)
        self.is_fallback = work.is_fallback
        self.path = work.path
        self.stream = work.stream
        # The judge sets these three when the attempt has failed.
        self.broke = False  # It ended as it would if the engine had died.
        self.streamed_for = 0.0  # For how long it was heard from, if it had output.
        self.lacked_adapter = False  # The endpoint no longer has the adapter that it listed.
        self.started_at = now
        self.prompt_tokens = work.prompt_tokens
        self.was_ready = endpoint.state is State.READY
        self.awaits_prefill = False  # Another server is computing its prompt.
        self._awaited: Collection[int] = ()  # Its blocks as a set, once its prefill is delegated.
        self._blocks = work.blocks
        self.sequences = work.sequences
        self._renewed_at = now
        self._behind_peers = engine.peer_prefill > 0
        cached, reported, self.tag, self._match = pool.cache.record_prompt(
            engine, work.blocks, work.prompt_tokens, now
        )
        self.cached_tokens = min(cached, work.prompt_tokens - 1)
        self.predicted_tokens = self.cached_tokens if reported is None else reported
        self._prefill = engine.prefill.add(work.prompt_tokens - self.cached_tokens, work.stream, now)
        self._loaded = (endpoint,) if engine is endpoint else (endpoint, engine)
        endpoint.in_flight += 1
        if work.is_background:
            pool.background += 1
        for loaded in self._loaded:
            loaded.leases[self] = None
            loaded.sequences += work.sequences
            loaded.note_peak()

    @property
    def predates_trial(self) -> bool:
        """If so, its failure is old news: the endpoint has been ejected for that already."""
        return self.started_at < self.endpoint.health.tried_since

    @property
    def awaits_token(self) -> bool:
        """Whether a stream has yet to have its first token."""
        return self._prefill.tokens > 0

    @property
    def present_tokens(self) -> int:
        """`cached_tokens`, without those that another server is still computing for an earlier request."""
        awaited = (other for other in self.engine.leases if isinstance(other, Lease) and other.awaits_prefill)
        alike = (other.cached_tokens for other in awaited if self._match.block in other._awaited)
        return min((self.cached_tokens, *alike))

    def delegate_prefill(self) -> None:
        """Another server computes the prompt, so it is no backlog here and tells nothing of the pace."""
        self.awaits_prefill = True
        self._awaited = frozenset(self._blocks)
        self.engine.prefill.drop(self._prefill)
        self._prefill.due = 0.0

    def reclaim_prefill(self, streamed: bool, now: float) -> None:
        """The endpoint computes the prompt after all."""
        self.awaits_prefill = False
        self.engine.prefill.drop(self._prefill)
        self._prefill = self.engine.prefill.add(self.prompt_tokens - self.cached_tokens, streamed, now)

    def first_token(self, now: float) -> None:
        """Only a stream shows this moment."""
        # Time spent behind another replica's prompts would make the endpoint look slow.
        self.engine.prefill.done(self._prefill, now, timed=not self._behind_peers)
        self.pool.rests.served(self.model, self.path)
        if self.pool.has_line:
            self.pool.released(self.endpoint)  # The engine has room for another prompt.

    def renew(self, older_than: float, now: float) -> None:
        """Keeps a long request in its endpoint's working set."""
        if self._renewed_at < older_than:
            self._renewed_at = now
            self.pool.cache.renew(self.engine, self._blocks, 0, now, tell_peers=True)

    def completed(self, output_tokens: int) -> None:
        engine, cache = self.engine, self.pool.cache
        now = self.pool.clock()
        seconds = now - self.started_at
        if self._prefill.due and output_tokens:
            uncached = self.prompt_tokens - self.cached_tokens
            engine.prefill.pace.observe_whole_reply(seconds, uncached, output_tokens, now)
        if seconds > _BRIEF:
            cache.renew(engine, self._blocks, output_tokens, now, tell_peers=self.pool.is_short_of_cache)
        elif output_tokens:
            cache.record_reply(engine, self._blocks, output_tokens)

    def turned_down(self) -> None:
        self.pool.cache.withdraw(self.engine, self._blocks, self._match)

    def release(self) -> None:
        endpoint = self.endpoint
        if self in endpoint.leases:
            self.engine.prefill.drop(self._prefill)
            endpoint.in_flight -= 1
            if self._is_background:
                self.pool.background -= 1
            for loaded in self._loaded:
                del loaded.leases[self]
                loaded.sequences -= self.sequences
                loaded.finished += 1
            self.pool.released(endpoint)
