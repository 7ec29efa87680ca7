from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from weakref import WeakKeyDictionary

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.scheduling.request import Request

_MAX_MODELS = 4096


class RoundRobin:
    """Scores 1 for the candidate that has gone longest without this model.

    Unlike a cursor, this spreads requests evenly when the candidates differ from one request to the next.
    """

    def __init__(self) -> None:
        self._turns = count(1)
        self._last_turn: defaultdict[str, WeakKeyDictionary[Endpoint, int]] = defaultdict(WeakKeyDictionary)

    def score(self, request: Request, candidates: Sequence[Endpoint]) -> Sequence[float] | None:
        if not (last_turn := self._last_turn.get(request.model)):
            return None
        turns = [last_turn.get(endpoint, 0) for endpoint in candidates]
        oldest = min(turns)
        return [1.0 if turn == oldest else 0.0 for turn in turns]

    def picked(self, request: Request, endpoint: Endpoint) -> None:
        if len(self._last_turn) >= _MAX_MODELS:
            self._last_turn.clear()
        self._last_turn[request.model][endpoint] = next(self._turns)
