"""A simulated engine's KV memory, which doubles as its prefix cache."""

from collections import OrderedDict
from typing import NamedTuple

from llmproxy.planning.plan.prompts import Blocks, hashed_block_at, tokens_up_to


class Caching(NamedTuple):
    """How an engine's prefix cache behaves."""

    tokens: float  # With offloading, it is more than running requests can use.
    # A next turn finds the last reply cached. It does not if its client or the template rewrites that.
    reuses_replies: bool = False
    # Where prompts part in the middle of a message, this share of the next hashed block is cached too.
    unseen_share: float = 0.0


class Cache:
    """A block is held by running requests, or idle. The oldest idle one is evicted first, from its end."""

    def __init__(self, caching: Caching) -> None:
        self.used = 0  # The tokens of running requests.
        self._caching = caching
        self._holders: dict[int, int] = {}
        # The tokens that are left of each. A reply is filed under the negative of its prompt's last block.
        self._idle: OrderedDict[int, float] = OrderedDict()
        self._idle_tokens = 0.0

    def growth(self, blocks: Blocks) -> int:
        """Gives the tokens by which a prompt would raise `used`."""
        held = next((block for block in reversed(blocks) if block in self._holders), 0)
        return tokens_up_to(blocks[-1]) - tokens_up_to(held)

    def acquire(self, blocks: Blocks, reserved: int) -> int:
        """Holds a prompt and room for its reply, and gives the tokens that were cached."""
        holders, idle = self._holders, self._idle
        self.used += self.growth(blocks) + reserved
        last_hit, partial = 0, 0.0
        for block in blocks:
            if block in holders:
                holders[block] += 1
                last_hit = block
                continue
            holders[block] = 1
            if left := idle.pop(block, 0):
                self._idle_tokens -= left
                if tokens_up_to(last_hit) + left >= tokens_up_to(block):
                    last_hit = block
                else:
                    partial = left
        cached = tokens_up_to(last_hit) + (partial or self._cached_after(last_hit))
        self._evict()
        return int(min(cached, tokens_up_to(blocks[-1]) - 1)) if self._caching.tokens else 0

    def release(self, blocks: Blocks, reserved: int, reply: int) -> None:
        holders, idle = self._holders, self._idle
        end = length = tokens_up_to(blocks[-1])
        self._idle_tokens += reply - idle.pop(-blocks[-1], 0)
        idle[-blocks[-1]] = reply
        for position in range(len(blocks) - 1, -1, -1):
            block = blocks[position]
            if holders[block] > 1:
                holders[block] -= 1
            else:
                del holders[block]
                start = tokens_up_to(blocks[position - 1]) if position else 0
                idle[block] = end - start
                end = start
        self._idle_tokens += length - end
        self.used -= length - end + reserved
        self._evict()

    def _cached_after(self, block: int) -> float:
        if -block not in self._idle:
            return self._caching.unseen_share * hashed_block_at(tokens_up_to(block)) if block else 0
        reply = self._idle.pop(-block) if self._caching.reuses_replies else 0
        self._idle_tokens -= reply
        return reply

    def _evict(self) -> None:
        idle = self._idle
        while idle and (excess := self.used + self._idle_tokens - self._caching.tokens) > 0:
            oldest = next(iter(idle))
            if idle[oldest] > excess:
                idle[oldest] -= excess
                self._idle_tokens -= excess
                return
            self._idle_tokens -= idle.pop(oldest)
