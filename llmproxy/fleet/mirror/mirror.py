"""Takes one engine's events and the prompts that are sent to it, and says what it has of a prompt."""

from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence

from llmproxy.fleet.mirror.anchors import Anchor, Anchors
from llmproxy.fleet.mirror.chain import Chain
from llmproxy.fleet.mirror.contract import TAG_PREFIX, Hit, tag_of
from llmproxy.fleet.mirror.marks import Mark, Marks
from llmproxy.protocol.kv_events import Event, Removed, Stored
from llmproxy.protocol.prompt import BLOCK_END

# Loading a token from host memory takes about a fifth as long as computing it.
OFFLOAD_WORTH = 0.8
IGNORED_AFTER = 20.0
MAX_CHAINS = 1024  # Of those that wait for their first store, and again of those that have had it.

_WAITS_FOR = 120.0
_RUNS_FOR = 20.0  # A reply that fills no block for this long is taken to have ended.
# Another replica's word of a prompt can come after the engine's.
_MAX_EARLY = 64
_EARLY_BY = 1.0
_MAX_TIERS = 8
_IGNORED_PROMPTS = 8


class Mirror:
    def __init__(self) -> None:
        self.is_offload_full = False  # The largest offload tier has begun to evict.
        self.is_ignored = False  # Prompts are sent that must be stored, and yet no event has their tags.
        self._awaited = 0
        self._awaited_since = 0.0
        self._block_size = 1
        self._reuses_replies = True  # Some templates change a reply, such as by leaving out its reasoning.
        self._marks = Marks()
        self._anchors = Anchors()
        self._tier_tokens = Counter[str]()
        self._waiting: OrderedDict[str, Chain] = OrderedDict()  # Both are by tag, the oldest first.
        self._running: OrderedDict[str, Chain] = OrderedDict()
        self._early: deque[tuple[float, Stored]] = deque(maxlen=_MAX_EARLY)
        self._returning: dict[int, Chain] = {}  # Evicted blocks that a waiting prompt will bring back.

    @property
    def offload_tokens(self) -> int:
        """What the largest offload tier has taken in since we began to listen."""
        return max(self._tier_tokens.values(), default=0)

    def find(self, blocks: Sequence[int], guessed_size: float) -> Hit | None:
        """Gives None if events have told nothing of the prompt. Past what they told, the guess counts."""
        anchor = self._anchors.last(blocks)
        if anchor is None:
            return None
        per_token = anchor.size / anchor.tokens
        mark, tokens = self._reach(anchor, (blocks[0] & BLOCK_END) / per_token)
        on_gpu = self._tokens_up_to(mark.last_on_gpu(), mark, tokens)
        cached = on_gpu if mark.on_gpu else self._tokens_up_to(mark.last_cached(), mark, tokens)
        if anchor.mark.is_cached:
            more = max(guessed_size / per_token - tokens, 0)
        else:
            more = max(self._returning_size(blocks) / per_token - cached, 0)
        worth = on_gpu + OFFLOAD_WORTH * (cached - on_gpu)
        return Hit((cached + more) * per_token, (worth + more) * per_token, cached + more)

    def expect(self, blocks: Sequence[int], estimated_tokens: float, now: float) -> None:
        """Takes a prompt that is being sent to the engine."""
        tag = tag_of(blocks)
        self._stop_waiting(tag)
        if len(self._waiting) >= MAX_CHAINS:
            self._stop_waiting(next(iter(self._waiting)))
        chain = self._waiting[tag] = Chain(blocks, estimated_tokens, now)
        anchor = self._anchors.last(blocks)
        if anchor and not anchor.mark.is_cached:
            self._returning.update(dict.fromkeys(blocks, chain))
        elif anchor and anchor.size == blocks[0] & BLOCK_END:
            self._anchors.renew(blocks)  # A full hit stores nothing, so no event will do this.
        for heard_at, event in self._early:
            if event.tag == tag and now - heard_at < _EARLY_BY:
                self._follow(event, now, is_counted=True)

    def await_store(self, now: float) -> None:
        """The prompt that is being sent is so new that the engine must store some of it."""
        if not self._awaited:
            self._awaited_since = now
        self._awaited += 1

    def withdraw(self, blocks: Sequence[int]) -> None:
        self._stop_waiting(tag_of(blocks))

    def apply(self, event: Event, now: float) -> None:
        if isinstance(event, Stored):
            self._store(event, now)
        elif isinstance(event, Removed):
            self._marks.count_removed(event)
            if event.tier in self._tier_tokens:
                self.is_offload_full |= self._tier_tokens[event.tier] == self.offload_tokens
                self._count_in_tier(event.tier, -len(event.keys) * self._block_size)
        else:
            self.clear()

    def clear(self) -> None:
        """Waiting prompts stay, since vLLM announces a reset only together with the next one's store."""
        self._marks = Marks()
        self._anchors = Anchors()
        self._running.clear()
        self._early.clear()
        self._tier_tokens.clear()

    def sweep(self, is_guessed: Callable[[int], bool], now: float) -> None:
        while self._waiting and next(iter(self._waiting.values())).heard_at < now - _WAITS_FOR:
            self._stop_waiting(next(iter(self._waiting)))
        while self._running and next(iter(self._running.values())).heard_at < now - _RUNS_FOR:
            self._running.popitem(last=False)
        while self._early and self._early[0][0] < now - _EARLY_BY:
            self._early.popleft()
        self._anchors.sweep(is_guessed)
        self.is_ignored = self._awaited >= _IGNORED_PROMPTS and now - self._awaited_since > IGNORED_AFTER

    def _store(self, event: Stored, now: float) -> None:
        if event.tier:
            self._marks.count_stored(event)
            self._count_in_tier(event.tier, len(event.keys) * (event.block_size or self._block_size))
            return
        self._block_size = max(self._block_size, event.block_size)
        if event.tag in self._waiting or event.tag in self._running:
            self._follow(event, now, is_counted=False)
            return
        self._marks.count_stored(event)
        if event.tag.startswith(TAG_PREFIX):
            self._early.append((now, event))

    def _follow(self, event: Stored, now: float, is_counted: bool) -> None:
        self._awaited = 0
        self.is_ignored = False
        chain, running = self._stop_waiting(event.tag), self._running.get(event.tag)
        # The same prompt may be sent again while the first is still being computed.
        if chain and not (running and running.is_continued_by(event)):
            chain.begin(event, self._marks, self._anchors)
            if chain.has_reused_reply is not None:
                self._reuses_replies = chain.has_reused_reply
            self._running[event.tag] = chain
        chain = self._running[event.tag]
        chain.heard_at = now
        self._running.move_to_end(event.tag)
        if len(self._running) > MAX_CHAINS:
            self._running.popitem(last=False)
        if not is_counted:
            self._marks.count_stored(event)
        chain.extend(event, self._marks, self._anchors)

    def _stop_waiting(self, tag: str) -> Chain | None:
        chain = self._waiting.pop(tag, None)
        if chain and self._returning:
            for block in chain.blocks:
                if self._returning.get(block) is chain:
                    del self._returning[block]
        return chain

    def _count_in_tier(self, tier: str, tokens: int) -> None:
        if tier in self._tier_tokens or len(self._tier_tokens) < _MAX_TIERS:
            self._tier_tokens[tier] = max(self._tier_tokens[tier] + tokens, 0)

    def _reach(self, anchor: Anchor, prompt_tokens: float) -> tuple[Mark, float]:
        """A prompt that goes on from the end of an earlier one repeats its reply, which is cached too."""
        reply = anchor.reply
        if reply and self._reuses_replies and anchor.tokens < reply.depth < prompt_tokens:
            return reply, reply.depth
        return anchor.mark, anchor.tokens

    def _tokens_up_to(self, cached: Mark | None, wanted: Mark, tokens: float) -> float:
        if cached is wanted:
            return tokens - tokens % self._block_size
        return min(cached.depth, tokens) if cached else 0

    def _returning_size(self, blocks: Sequence[int]) -> int:
        position = bisect_left(blocks, True, key=self._returning.__contains__)
        return blocks[position] & BLOCK_END if position < len(blocks) else 0
