"""Remembers which of a pool's models turn all requests away, so that fallbacks need not ask them first."""

from dataclasses import dataclass

from llmproxy.config.schema import Ejection


@dataclass(slots=True)
class _Rest:
    refusals: int = 0  # In a row.
    seconds: float = 0.0
    until: float = 0.0


class Rests:
    """Entries are by model and route. Only configured models are entered, which bounds them."""

    def __init__(self, rules: Ejection) -> None:
        self._rules = rules
        self._rests: dict[tuple[str, str], _Rest] = {}

    def is_resting(self, model: str, path: str, now: float) -> bool:
        rest = self._rests.get((model, path))
        return rest is not None and now < rest.until

    def refused(self, model: str, path: str, is_busy: bool, now: float) -> None:
        """Each rest is twice as long as the last, except for a busy model, which may soon have room."""
        rules = self._rules
        rest = self._rests.setdefault((model, path), _Rest())
        rest.refusals += 1
        if rest.refusals >= rules.failures and now >= rest.until:
            longer = min(rest.seconds * 2 or rules.backoff, rules.max_backoff)
            rest.seconds = rules.backoff if is_busy else longer
            rest.until = now + rest.seconds

    def served(self, model: str, path: str) -> None:
        if self._rests:
            self._rests.pop((model, path), None)
