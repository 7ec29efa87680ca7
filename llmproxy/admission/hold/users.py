"""Who has used a pool of late. A user is a key at one criticality."""

from collections import OrderedDict

from llmproxy.config.schema import Criticality
from llmproxy.scheduling.request import Request

_REMEMBERED_FOR = 60.0


class Users:
    def __init__(self) -> None:
        self._seen_at: OrderedDict[tuple[str, Criticality], float] = OrderedDict()  # The latest comes last.

    def record(self, key_name: str, criticality: Criticality, now: float) -> None:
        self._seen_at[key_name, criticality] = now
        self._seen_at.move_to_end((key_name, criticality))

    def age(self, now: float) -> None:
        while self._seen_at and now - next(iter(self._seen_at.values())) > _REMEMBERED_FOR:
            self._seen_at.popitem(last=False)

    def besides(self, request: Request) -> int:
        """How many there are other than the request's own."""
        return len(self._seen_at) - ((request.key_name, request.criticality) in self._seen_at)
