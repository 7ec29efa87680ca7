"""Bounds the retries that a sick pool gets."""

_FIRST_TOKENS = 20.0
_MAX_TOKENS = 100.0


class RetryBudget:
    """A pool's allowance. Each request adds a fraction of a retry, and a retry that helps is paid back.

    So a sick fleet gets only that fraction more than its traffic, while retries that work cost nothing.
    """

    def __init__(self) -> None:
        self._tokens = _FIRST_TOKENS

    def deposit(self, tokens: float) -> None:
        if self._tokens < _MAX_TOKENS:
            self._tokens += tokens

    def withdraw(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True
