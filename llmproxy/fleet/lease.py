"""One request's load on one endpoint: counted at the pick, and released exactly once."""

from collections.abc import Sequence
from time import monotonic

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool
from llmproxy.protocol.prompt import BLOCK_END

# A cache holds minutes of prompts. After a request this short, its blocks are as good as new.
_BRIEF = 1.0
_READY = State.READY


class Lease:
    __slots__ = (
        "_behind_peers", "_blocks", "_deepest", "_prefill", "cached_tokens", "endpoint", "pool", "was_ready",
    )  # fmt: skip

    def __init__(
        self, pool: Pool, endpoint: Endpoint, blocks: Sequence[int], tokens: int, streamed: bool, now: float
    ) -> None:
        self.pool, self.endpoint, self._blocks = pool, endpoint, blocks
        self.was_ready = endpoint.state is _READY
        self._behind_peers = endpoint.peer_prefill > 0
        # At once, so that a burst with one new prefix sees where the first of it went.
        deepest = self._deepest = endpoint.prefixes.touch(blocks, pool.cache_size(endpoint))
        if deepest:
            pool.popularity.count(deepest, now)
        cached = int((deepest & BLOCK_END) / pool.token_length.bytes_per_token)
        self.cached_tokens = cached if cached < tokens else tokens - 1
        self._prefill = endpoint.prefill.add(tokens - self.cached_tokens, streamed, now)
        endpoint.leases[self._prefill] = tokens
        endpoint.in_flight += 1
        endpoint.note_peak()
        for callback in pool.on_prompt:
            callback(endpoint, blocks)

    @property
    def predates_trial(self) -> bool:
        """Then its failure is old news: the endpoint has been ejected for that already."""
        return self._prefill.queued_at < self.endpoint.health.tried_since

    def first_token(self, now: float) -> None:
        """Only a stream shows this moment."""
        # Time spent behind another replica's prompts would make the endpoint look slow.
        self.endpoint.prefill.done(self._prefill, now, timed=not self._behind_peers)
        self.endpoint.health.progressed(now)

    def completed(self, output_tokens: int) -> None:
        endpoint, prefill, now = self.endpoint, self._prefill, monotonic()
        seconds = now - prefill.queued_at
        if prefill.due and output_tokens:
            uncached = endpoint.leases[prefill] - self.cached_tokens
            endpoint.prefill.pace.observe_whole_reply(seconds, uncached, output_tokens, now)
        capacity = self.pool.cache_size(endpoint)
        if output_tokens:
            endpoint.prefixes.displace(int(output_tokens * self.pool.token_length.bytes_per_token), capacity)
        # The engine frees a request's blocks at its end, so that is when they start to age.
        if seconds > _BRIEF:
            endpoint.prefixes.touch(self._blocks, capacity)

    def turned_down(self) -> None:
        """The engine never computed the prompt, so it must not draw the next one like it."""
        cached_before = self._deepest & BLOCK_END
        added = [block for block in self._blocks if block & BLOCK_END > cached_before]
        self.endpoint.prefixes.forget(added, keep=0)
        for callback in self.pool.on_withdrawal:
            callback(self.endpoint, added)

    def release(self) -> None:
        endpoint = self.endpoint
        if endpoint.leases.pop(self._prefill, None) is not None:
            endpoint.prefill.drop(self._prefill)
            endpoint.in_flight -= 1
            self.pool.released(endpoint)
