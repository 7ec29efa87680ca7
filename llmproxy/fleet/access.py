"""Whether requests get in to an endpoint, which they do not if its key or its path is wrong.

Polls only raise a suspicion, because a server may keep its pages from us and still serve. Requests settle it.
An endpoint that is set aside lets the others go first, and still gets what no other can serve.

| What happens | State afterwards |
|---|---|
| It lists its models | SOUND |
| Its pages give a slight doubt | UNKNOWN |
| They give a strong doubt | SUSPECT, until it serves a request |
| They refuse the pool's key | REFUSING, until they take it or it serves a request |
| It turns away a request that another then serves | REFUSING, until it serves a request |
| Its trial is due | UNKNOWN, until it serves or turns away a request |
"""

import math
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import Protocol, TypeVar

TRIAL_INTERVAL = 30.0
DENIED = (401, 403)
WRONG_PATH = (404, 405)


class Suspicion(IntEnum):
    """What the polls say."""

    NONE = auto()  # It lists its models.
    SLIGHT = auto()  # It has no list of models, but is like a model server in another way.
    STRONG = auto()  # It has none of the pages, or wants a key that clients may have.
    CERTAIN = auto()  # It refuses the pool's key. The polls will show when that ends, so it needs no trials.


class AccessState(Enum):
    SOUND = auto()
    UNKNOWN = auto()  # It gets its share, but is no reason to set a suspect aside.
    SUSPECT = auto()  # It is set aside if another is sound. A pool whose servers are all alike is unaffected.
    REFUSING = auto()  # It is known to turn requests away, and is set aside for any other.


class Access:
    """What is known of whether an endpoint lets us in. Whoever changes its `state` then tells the pool."""

    def __init__(self) -> None:
        self.suspicion = Suspicion.NONE
        self.has_served = False  # It has served a request since the doubt last changed.
        self.is_refusing = False
        self._trial_at = -math.inf
        self._is_trial_due = False
        self._cleared_at = -math.inf  # What happened before this moment is not held against it.

    @property
    def state(self) -> AccessState:
        if self.is_refusing:
            return AccessState.UNKNOWN if self._is_trial_due else AccessState.REFUSING
        if self.suspicion is Suspicion.NONE:
            return AccessState.SOUND
        if self.suspicion is Suspicion.SLIGHT or self.has_served or self._is_trial_due:
            return AccessState.UNKNOWN
        return AccessState.REFUSING if self.suspicion is Suspicion.CERTAIN else AccessState.SUSPECT

    def polled(self, suspicion: Suspicion, now: float) -> None:
        if suspicion is not self.suspicion:
            self.suspicion = suspicion
            self.forget_requests(now)
            self.postpone_trial(now)
        is_set_aside = self.is_refusing or suspicion is Suspicion.STRONG
        self._is_trial_due = is_set_aside and suspicion is not Suspicion.CERTAIN and now >= self._trial_at

    def forget_requests(self, now: float) -> None:
        """For a server that may have been started with other settings."""
        self.has_served = False
        self.is_refusing = False
        self._cleared_at = now

    def served(self, now: float) -> None:
        self.has_served = True
        self.is_refusing = False
        self._cleared_at = now

    def refused(self, sent_at: float, now: float) -> None:
        """Another endpoint has served a request that this one turned away, which may be long ago."""
        if sent_at >= self._cleared_at:
            self.has_served = False
            self.is_refusing = True
            self.postpone_trial(now)

    def postpone_trial(self, now: float) -> None:
        self._trial_at = now + TRIAL_INTERVAL
        self._is_trial_due = False

    def may_be_to_blame(self, status: int, is_repeated: bool) -> bool:
        """Whether a client error could come of the key or the path."""
        if self.has_served:
            # Its path is right. Its key may have changed, and only open pages would fail to show that.
            return status in DENIED and is_repeated and self.suspicion is Suspicion.NONE
        is_in_doubt = self.suspicion is not Suspicion.NONE or self.is_refusing or is_repeated
        return status in DENIED + WRONG_PATH and is_in_doubt

    def is_likelier_than(self, other: "Access") -> bool:
        """Whether a request that the other turned away has a better chance here."""
        return self.has_served or (self.suspicion, self.is_refusing) < (other.suspicion, other.is_refusing)


class _Health(Protocol):
    @property
    def access(self) -> Access: ...


class _Member(Protocol):
    @property
    def health(self) -> _Health: ...


T = TypeVar("T", bound=_Member)


def without_set_aside(endpoints: Sequence[T]) -> list[T]:
    """Drops the endpoints that are set aside, unless that would leave none."""
    states = [endpoint.health.access.state for endpoint in endpoints]
    set_aside = (
        (AccessState.SUSPECT, AccessState.REFUSING)
        if AccessState.SOUND in states
        else (AccessState.REFUSING,)
    )
    kept = [each for each, state in zip(endpoints, states, strict=True) if state not in set_aside]
    return kept or list(endpoints)
