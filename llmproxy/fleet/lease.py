"""One request's load on one endpoint: counted at the pick, and released exactly once."""

from collections.abc import Sequence

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.health import State
from llmproxy.fleet.pool import Pool


class Lease:
    __slots__ = (
        "_blocks",
        "_matched",
        "_prefill",
        "cached_tokens",
        "endpoint",
        "pool",
        "started",
        "was_ready",
    )

    def __init__(
        self, pool: Pool, endpoint: Endpoint, blocks: Sequence[int], tokens: int, streamed: bool, now: float
    ) -> None:
        self.pool, self.endpoint, self.started, self._blocks = pool, endpoint, now, blocks
        self.was_ready = endpoint.state is State.READY
        self._matched = endpoint.prefixes.match(blocks)
        self.cached_tokens = min(int(self._matched / pool.token_length.bytes_per_token), tokens - 1)
        self._prefill = endpoint.prefill.add(tokens - self.cached_tokens, streamed, now)
        endpoint.leases[self._prefill] = tokens
        endpoint.in_flight += 1
        endpoint.note_peak()
        # At once, so that a burst with one new prefix sees where the first of it went.
        endpoint.prefixes.touch(blocks, pool.cache_size(endpoint))
        for callback in pool.on_prompt:
            callback(endpoint, blocks)

    def first_token(self, now: float) -> None:
        """Only a stream shows this moment."""
        self.endpoint.prefill.done(self._prefill, now)
        self.endpoint.health.progressed(now)

    def completed(self, output_tokens: int) -> None:
        """The engine frees a request's blocks at its end, so that is when they start to age."""
        prefixes, capacity = self.endpoint.prefixes, self.pool.cache_size(self.endpoint)
        if output_tokens:
            prefixes.displace(int(output_tokens * self.pool.token_length.bytes_per_token), capacity)
        prefixes.touch(self._blocks, capacity)

    def turned_down(self) -> None:
        """The engine never computed the prompt, so it must not draw the next one like it."""
        self.endpoint.prefixes.forget(self._blocks, keep=self._matched)

    def release(self) -> None:
        endpoint = self.endpoint
        if endpoint.leases.pop(self._prefill, None) is not None:
            endpoint.prefill.drop(self._prefill)
            endpoint.in_flight -= 1
            self.pool.released(endpoint)
