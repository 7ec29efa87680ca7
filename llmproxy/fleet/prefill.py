"""The prompt tokens that an endpoint still has to compute, and how fast it computes."""

from collections import deque

# Until there are measurements, the pace is about that of an 8B model on a data-centre GPU.
_SECONDS_PER_TOKEN = 50e-6
# The pool's pace weighs as much as this many of an endpoint's own tokens or seconds, whichever is more.
_PRIOR_TOKENS = 20_000
_PRIOR_SECONDS = 1.0
_HALF_LIFE = 60.0
_UPDATE_INTERVAL = 0.1
# Smaller differences are noise, and must not decide between endpoints that are otherwise equal.
_DEAD_BAND = 1.15
# A decode step in a batch takes about as long as prefilling this many tokens.
TOKENS_PER_STEP = 400
# A whole reply's time says less about speed than a stream's first token does.
_WHOLE_REPLY_WEIGHT = 0.05


class Pace:
    """Seconds per prefilled token, as a ratio of decaying sums.

    With few or old samples it leans on `peers`, so an endpoint once found slow is tried again.
    """

    __slots__ = ("_peers", "_seconds", "_tokens", "_updated_at", "seconds_per_token", "slowness")

    def __init__(self, peers: "Pace | None" = None) -> None:
        self._peers = peers
        self._seconds = 0.0
        self._tokens = 0.0
        self._updated_at = 0.0
        self.seconds_per_token: float = peers.seconds_per_token if peers else _SECONDS_PER_TOKEN
        self.slowness = 1.0  # Above 1, the endpoint is slower than its peers.

    def observe(self, seconds: float, tokens: float, now: float) -> None:
        self._seconds += seconds
        self._tokens += tokens
        if peers := self._peers:
            peers._seconds += seconds
            peers._tokens += tokens
        if now - self._updated_at >= _UPDATE_INTERVAL:
            self.age(now)

    def observe_whole_reply(self, seconds: float, prompt_tokens: int, output_tokens: int, now: float) -> None:
        tokens = prompt_tokens + output_tokens * TOKENS_PER_STEP
        self.observe(seconds * _WHOLE_REPLY_WEIGHT, tokens * _WHOLE_REPLY_WEIGHT, now)

    def age(self, now: float) -> None:
        """Decays the sums for the time that has passed, and recomputes the estimate from them."""
        decay = 0.5 ** (max(now - self._updated_at, 0) / _HALF_LIFE) if self._updated_at else 1.0
        self._seconds *= decay
        self._tokens *= decay
        self._updated_at = now
        if not self._peers:
            if self._seconds > 0 and self._tokens > 0:
                self.seconds_per_token = self._seconds / self._tokens
            return
        self._peers.age(now)
        prior = self._peers.seconds_per_token
        prior_tokens = max(_PRIOR_TOKENS, _PRIOR_SECONDS / prior)
        self.seconds_per_token = (self._seconds + prior * prior_tokens) / (self._tokens + prior_tokens)
        ratio = self.seconds_per_token / prior
        self.slowness = max(ratio / _DEAD_BAND, 1.0) if ratio > 1 else min(ratio * _DEAD_BAND, 1.0)


class Prefill:
    """One request's uncached tokens, until they are computed."""

    __slots__ = ("due", "queued_at", "tokens")

    def __init__(self, tokens: int, queued_at: float) -> None:
        self.tokens = tokens
        self.queued_at = queued_at
        self.due = 0.0  # For a reply that is not streamed, this is when the prefill is expected to end.


class PrefillQueue:
    """Tokens leave at a stream's first token. A whole reply hides that moment, so there it is estimated."""

    __slots__ = ("_last_done", "_unstreamed", "pace", "tokens")

    def __init__(self, peers: Pace) -> None:
        self.pace = Pace(peers)
        self.tokens = 0
        self._unstreamed: deque[Prefill] = deque()
        self._last_done = 0.0

    def add(self, tokens: int, streamed: bool, now: float) -> Prefill:
        prefill = Prefill(tokens, now)
        if not streamed:
            prefill.due = now + (self.backlog(now) + tokens) * self.pace.seconds_per_token
            self._unstreamed.append(prefill)
        self.tokens += tokens
        return prefill

    def backlog(self, now: float) -> int:
        unstreamed = self._unstreamed
        while unstreamed and (unstreamed[0].due <= now or not unstreamed[0].tokens):
            self.drop(unstreamed.popleft())
        return self.tokens

    def done(self, prefill: Prefill, now: float, timed: bool = True) -> None:
        """Prompts are computed in order, so this one had the engine since the one before it was done."""
        if prefill.tokens:
            if timed:
                self.pace.observe(now - max(prefill.queued_at, self._last_done), prefill.tokens, now)
            self._last_done = now
            self.drop(prefill)

    def drop(self, prefill: Prefill) -> None:
        self.tokens -= prefill.tokens
        prefill.tokens = 0
