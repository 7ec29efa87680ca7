"""The answer to whether a request goes now."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from llmproxy.fleet.endpoint import Endpoint


class Reason(StrEnum):
    """The values are metric labels."""

    CACHE = "cache"
    FAIRNESS = "fairness"
    BACKGROUND = "background"


class Verdict(NamedTuple):
    allowed: Sequence[Endpoint]  # Empty when the request must wait.
    reason: Reason | None = None  # What it waits for, or what it takes a turn at.
    home: Endpoint | None = None  # The one endpoint that it waits for, if no other would do.
    is_short: bool = False  # Short requests have a line of their own.

    @property
    def lacks_only_room(self) -> bool:
        """Nothing holds the request, but every candidate is at `max_in_flight`."""
        return not (self.allowed or self.reason)
