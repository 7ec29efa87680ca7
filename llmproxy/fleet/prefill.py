"""The prompt tokens that an endpoint still has to compute, and how fast it computes them."""

from collections import deque

# Until there are measurements: about an 8B model on a data-centre GPU.
_SECONDS_PER_TOKEN = 50e-6
# A guess weighs as much as this many measured tokens.
_GUESS_WEIGHT = 20_000
_HALF_LIFE = 60.0


class Pace:
    """Seconds per prefilled token, as a ratio of decaying sums.

    With few or old samples it leans on `peers`, so an endpoint once found slow is tried again.
    """

    __slots__ = ("_at", "_peers", "_seconds", "_tokens", "seconds_per_token")

    def __init__(self, peers: "Pace | None" = None) -> None:
        self._peers = peers
        self._seconds = self._tokens = self._at = 0.0
        self.seconds_per_token: float = peers.seconds_per_token if peers else _SECONDS_PER_TOKEN

    def observe(self, seconds: float, tokens: float, now: float) -> None:
        kept = 0.5 ** ((now - self._at) / _HALF_LIFE)
        self._seconds, self._tokens, self._at = (
            self._seconds * kept + seconds,
            self._tokens * kept + tokens,
            now,
        )
        if self._peers:
            if tokens:
                self._peers.observe(seconds, tokens, now)
            guess = self._peers.seconds_per_token * _GUESS_WEIGHT
            self.seconds_per_token = (self._seconds + guess) / (self._tokens + _GUESS_WEIGHT)
        elif self._seconds:
            self.seconds_per_token = self._seconds / self._tokens


class Prefill:
    """One request's uncached tokens."""

    __slots__ = ("due", "queued_at", "tokens")

    def __init__(self, tokens: int, queued_at: float) -> None:
        self.tokens, self.queued_at, self.due = tokens, queued_at, 0.0


class PrefillQueue:
    __slots__ = ("_last_done", "_unseen", "pace", "tokens")

    def __init__(self, peers: Pace) -> None:
        self.pace = Pace(peers)
        self.tokens = 0
        self._unseen: deque[Prefill] = deque()  # of replies that are not streamed
        self._last_done = 0.0

    def add(self, tokens: int, streamed: bool, now: float) -> Prefill:
        prefill = Prefill(tokens, now)
        if not streamed:
            prefill.due = now + (self.backlog(now) + tokens) * self.pace.seconds_per_token
            self._unseen.append(prefill)
        self.tokens += tokens
        return prefill

    def backlog(self, now: float) -> float:
        unseen = self._unseen
        while unseen and (unseen[0].due <= now or not unseen[0].tokens):
            self.drop(unseen.popleft())
        return self.tokens

    def done(self, prefill: Prefill, now: float) -> None:
        self.pace.observe(now - max(prefill.queued_at, self._last_done), prefill.tokens, now)
        self._last_done = now
        self.drop(prefill)

    def drop(self, prefill: Prefill) -> None:
        self.tokens -= prefill.tokens
        prefill.tokens = 0
