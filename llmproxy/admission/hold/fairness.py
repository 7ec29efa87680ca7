"""Holding for fairness: when every engine is full, the rest waits in our queue, where keys take turns."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from llmproxy.admission.hold.homes import HomeLines, cache_home
from llmproxy.admission.hold.level import Level
from llmproxy.admission.hold.verdict import Reason, Verdict
from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request

_LINE_LASTS = 1.0
# After this long in line for its home, a conversation does better on an endpoint that has no queue.
_WAIT_FOR_HOME = 2.0
# A move computes its cached tokens again, which delays others too. So it also waits this many times as long.
_MOVE_CHARGE = 4
_MOMENT = 1.0  # An endpoint with room to spare makes some wait this long too, behind a prompt or two.
_MAX_MODELS = 1024


class Fairness:
    def __init__(self, home_lines: HomeLines) -> None:
        self._home_lines = home_lines
        self._levels: WeakKeyDictionary[Endpoint, Level] = WeakKeyDictionary()
        self._line_at: dict[str, float] = {}  # When a request for each model last waited for a place.

    def level(self, endpoint: Endpoint) -> Level:
        if (level := self._levels.get(endpoint)) is None:
            level = self._levels[endpoint] = Level()
        return level

    def is_overloaded(self, request: Request, candidates: Sequence[Endpoint], now: float) -> bool:
        """While there is a line, one endpoint that has room must not let all of it loose."""
        has_line = now - self._line_at.get(request.model, -math.inf) < _LINE_LASTS
        return has_line or all(self.level(endpoint).is_overloaded(endpoint, now) for endpoint in candidates)

    def decide(
        self, request: Request, candidates: Sequence[Endpoint], longest_short: float, now: float
    ) -> Verdict:
        homes = _homes(request, candidates)
        with_room = [endpoint for endpoint in homes if self.level(endpoint).has_room(endpoint, now)]
        is_short = request.prompt_tokens * request.sequences <= longest_short
        if is_short and not with_room:
            with_room = [each for each in homes if self.level(each).has_room_for_short(each, longest_short)]
        return Verdict(with_room, Reason.FAIRNESS, homes[0] if len(homes) == 1 else None, is_short)

    def spare(
        self, request: Request, candidates: Sequence[Endpoint], home: Endpoint, now: float
    ) -> Sequence[Endpoint]:
        """Where a conversation may move while its home is full. Otherwise a new endpoint would stay empty."""
        idle = [endpoint for endpoint in candidates if not endpoint.load]
        (cached,) = request.pool.cache.warmth([home], request.blocks).expected
        patience = _WAIT_FOR_HOME + _MOVE_CHARGE * cached * home.prefill.pace.seconds_per_token
        if self._home_lines.longest_wait(home, now) < patience:
            return idle
        quiet = [endpoint for endpoint in candidates if self.level(endpoint).is_quiet(now)]
        return [endpoint for endpoint in quiet if self.level(endpoint).has_room(endpoint, now)] or idle

    def record_hold(self, request: Request, verdict: Verdict, now: float) -> None:
        is_in_line = verdict.reason is Reason.FAIRNESS
        # One that waits for the cache has left the working set, so it must not keep others in it.
        self._home_lines.place(request, verdict.home if is_in_line else None, now)
        if verdict.home and not (is_in_line and self._home_lines.longest_wait(verdict.home, now) < _MOMENT):
            self.level(verdict.home).record_waiter(now)
        if is_in_line and not request.is_background:
            if len(self._line_at) >= _MAX_MODELS:
                self._line_at.clear()
            self._line_at[request.model] = now


def _homes(request: Request, candidates: Sequence[Endpoint]) -> Sequence[Endpoint]:
    """The one endpoint that has most of its prompt, or else that of its session, or else any."""
    if home := cache_home(request, candidates):
        return [home]
    # A prompt that many requests share, such as a document, is also worth waiting for while it has one copy.
    expected = request.pool.cache.warmth(candidates, request.blocks).expected
    warm = [each for each, has in zip(candidates, expected, strict=True) if has > request.prompt_tokens / 2]
    if len(warm) == 1:
        return warm
    return [endpoint for endpoint in candidates if request.is_home(endpoint)] or candidates
