"""What a pool's endpoints have cached, in tokens. Block hashes and byte offsets stay inside.

It is guessed from the prompts that were sent. An engine's KV events, if followed, overrule the guess.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.estimates import TokenLength
from llmproxy.fleet.mirror.contract import Hit, tag_of
from llmproxy.fleet.popularity import Popularity
from llmproxy.fleet.prefix_index import Match, PrefixIndex
from llmproxy.protocol.prompt import BLOCK_END

Blocks = Sequence[int]

_REMEMBERED_FOR = 120.0
# A prefix that has ended the match of this many recent requests belongs to no single conversation.
_SHARED = 3
_SURE_TO_STORE = 256  # This many new tokens fill a block.


class Warmth(NamedTuple):
    expected: list[float]  # For each candidate, the tokens that it can be expected to have cached.
    popularity: int  # How many recent requests found the same prefix as the warmest candidate has.


class History(NamedTuple):
    """What the pool has seen of a prompt before."""

    shared: float  # The tokens that it has in common with other conversations, such as a system prompt.
    own: float  # The tokens after those, which only its own earlier turns had.
    used_at: float  # When they were last used.


class Receipt(NamedTuple):
    """What an endpoint had of a prompt when it was sent there."""

    cached_tokens: int  # On the scale of the request's estimated `prompt_tokens`.
    reported_tokens: int | None  # What the engine should report as cached, if its events tell.
    tag: str  # What the request must carry to be known in the engine's events, if they are followed.
    match: Match


class CacheView:
    def __init__(self, token_length: TokenLength) -> None:
        self.popularity = Popularity()
        self.is_crowded = False  # The conversations of late nearly fill a cache. The hold policy sets it.
        # These tell other replicas what has been sent to an endpoint, and what it never computed.
        self.on_prompt: list[Callable[[Endpoint, Blocks], None]] = []
        self.on_withdrawal: list[Callable[[Endpoint, Blocks], None]] = []
        self.on_park: list[Callable[[Endpoint, Blocks], None]] = []  # It gets the one block that was parked.
        self._token_length = token_length

    # Questions.

    def cached_tokens(self, endpoint: Endpoint, blocks: Blocks) -> float:
        guessed = endpoint.prefixes.match(blocks).cached
        hit = self._correct(endpoint, blocks, guessed)
        return (hit.worth if hit else guessed) / self._token_length.bytes_per_token

    def warmth(self, candidates: Sequence[Endpoint], blocks: Blocks) -> Warmth:
        per_token = self._token_length.bytes_per_token
        found = PrefixIndex.search([endpoint.prefixes for endpoint in candidates], blocks)
        expected = []
        warmest, most = 0, 0.0
        for endpoint, (block, cached) in zip(candidates, found, strict=True):
            evicted = (block & BLOCK_END) - cached
            tokens = (cached + evicted * endpoint.survival if evicted else cached) / per_token
            if (endpoint.mirror or endpoint.ranks) and (hit := self._correct(endpoint, blocks, cached)):
                tokens = hit.worth / per_token
            expected.append(tokens)
            if tokens > most:
                warmest, most = block, tokens
        return Warmth(expected, self.popularity.hits.get(warmest, 0))

    def history(self, candidates: Sequence[Endpoint], blocks: Blocks) -> History:
        matches = (endpoint.prefixes.match(blocks) for endpoint in candidates)
        longest = max(matches, key=lambda match: (match.remembered, match.used_at))
        hits = self.popularity.hits
        shared = next((block & BLOCK_END for block in blocks if hits.get(block, 0) >= _SHARED), 0)
        shared = min(shared, longest.remembered)
        per_token = self._token_length.bytes_per_token
        return History(shared / per_token, (longest.remembered - shared) / per_token, longest.used_at)

    def working_set(self, endpoint: Endpoint, since: float) -> float:
        """The tokens of the conversations that have used the endpoint since then."""
        return endpoint.prefixes.working_set(since) / self._token_length.bytes_per_token

    def in_working_set(self, endpoint: Endpoint, blocks: Blocks, since: float) -> float:
        """How many of the prompt's tokens the endpoint's working set has already."""
        index = endpoint.prefixes
        return index.in_working_set(index.match(blocks).block, since) / self._token_length.bytes_per_token

    # News.

    def record_prompt(self, endpoint: Endpoint, blocks: Blocks, tokens: int, now: float) -> Receipt:
        """Counts a prompt as cached at once, so that a burst with one new prefix sees where it went."""
        before = self._touch(endpoint, blocks, tokens, now)
        for callback in self.on_prompt:
            callback(endpoint, blocks)
        hit = self._correct(endpoint, blocks, before.cached)
        cached_tokens = int((hit.size if hit else before.cached) / self._token_length.bytes_per_token)
        if not (endpoint.mirror and blocks):
            return Receipt(cached_tokens, None, "", before)
        endpoint.mirror.expect(blocks, tokens, now)
        if tokens - cached_tokens > _SURE_TO_STORE:
            endpoint.mirror.await_store(now)
        return Receipt(cached_tokens, int(hit.tokens) if hit else None, tag_of(blocks), before)

    def record_peers_prompt(self, endpoint: Endpoint, blocks: Blocks, now: float) -> None:
        # While the caches are crowded, a peer repeats its running prompts. Those are not new requests.
        if self.is_crowded and endpoint.prefixes.match(blocks).block == blocks[0]:
            endpoint.prefixes.touch(blocks, self._capacity(endpoint), now)
        else:
            tokens = (blocks[0] & BLOCK_END) / self._token_length.bytes_per_token
            self._touch(endpoint, blocks, tokens, now)
            if endpoint.mirror:
                endpoint.mirror.expect(blocks, tokens, now)

    def renew(
        self, endpoint: Endpoint, blocks: Blocks, output_tokens: int, now: float, tell_peers: bool
    ) -> None:
        """An engine keeps a running request's blocks, so they start to age only at its end."""
        endpoint.prefixes.touch(blocks, self._capacity(endpoint), now, self._size_of(output_tokens))
        for callback in self.on_prompt if tell_peers else ():
            callback(endpoint, blocks)

    def record_reply(self, endpoint: Endpoint, blocks: Blocks, output_tokens: int) -> None:
        endpoint.prefixes.add_reply(blocks, self._size_of(output_tokens), self._capacity(endpoint))

    def withdraw(self, endpoint: Endpoint, blocks: Blocks, before: Match) -> None:
        """The engine never computed the prompt, so it must not draw the next one like it."""
        added = [block for block in blocks if block & BLOCK_END > before.cached]
        self.record_peers_withdrawal(endpoint, added)
        for callback in self.on_withdrawal:
            callback(endpoint, added)

    def record_peers_withdrawal(self, endpoint: Endpoint, last_blocks: Blocks) -> None:
        endpoint.prefixes.forget(last_blocks)
        if endpoint.mirror and last_blocks:
            endpoint.mirror.withdraw(last_blocks)

    def park(self, endpoint: Endpoint, blocks: Blocks) -> None:
        """Takes a conversation that has to wait out of the endpoint's working set."""
        block = endpoint.prefixes.match(blocks).block
        if block and self.popularity.hits.get(block, 0) < _SHARED:
            endpoint.prefixes.park(block)
            for callback in self.on_park:
                callback(endpoint, (block,))

    def scraped(self, endpoint: Endpoint, now: float) -> None:
        endpoint.prefixes.resize(self._capacity(endpoint))
        endpoint.prefixes.forget_evicted(now - _REMEMBERED_FOR if endpoint.counts_hits else now)
        if endpoint.mirror:
            endpoint.mirror.sweep(endpoint.prefixes.is_cached, now)

    def _correct(self, endpoint: Endpoint, blocks: Blocks, guessed: int) -> Hit | None:
        """Gives None where the guess stands."""
        if endpoint.ranks:
            # The server will choose the rank, and only one of them has the prompt.
            size = guessed / len(endpoint.ranks)
            return Hit(size, size, size / self._token_length.bytes_per_token)
        return endpoint.mirror.find(blocks, guessed) if endpoint.mirror else None

    def _touch(self, endpoint: Endpoint, blocks: Blocks, tokens: float, now: float) -> Match:
        before = endpoint.prefixes.touch(blocks, self._capacity(endpoint), now)
        if before.block:
            self.popularity.count(before.block, now)
        if endpoint.counts_hits and blocks:
            per_token = self._token_length.bytes_per_token
            evicted = before.remembered - before.cached
            endpoint.capacity.record_prompt(tokens, before.cached / per_token, evicted / per_token)
        return before

    def _capacity(self, endpoint: Endpoint) -> float:
        return endpoint.cache_tokens * self._token_length.bytes_per_token

    def _size_of(self, tokens: int) -> int:
        return int(tokens * self._token_length.bytes_per_token)
