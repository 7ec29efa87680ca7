"""What a pool's requests have shown about handing blocks over, which no probe can see.

A transfer that fails shows only that the pair is bad, so first the pair is avoided. The prefill server is at
fault once a second decode server fails with it too.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.pool import Pool
from llmproxy.fleet.problems import report
from llmproxy.fleet.roles import decodes

# A run of failures keeps requests away for this long. One more failure after that does so again.
_AVOIDED_FOR = 30.0
_HANDING_OVER = "split: handing over"
_READING = "split: reading"


@dataclass(slots=True)
class _Run:
    """Failures in a row."""

    count: int = 0
    last_at: float = 0.0

    def add(self, now: float) -> None:
        self.count += 1
        self.last_at = now

    def keeps_away_from(self, prefill: Endpoint, now: float) -> bool:
        """A server that is back from an ejection may have been restarted, so it is tried at once."""
        health = prefill.health
        is_recent = self.last_at > max(now - _AVOIDED_FOR, health.tried_since)
        return is_recent and self.count >= health.rules.failures


@dataclass(slots=True)
class _History:
    """One prefill server's. The keys are decode servers, which are forgotten when they leave."""

    empty_handed: _Run = field(default_factory=_Run)
    unread: WeakKeyDictionary[Endpoint, _Run] = field(default_factory=WeakKeyDictionary)
    read_at: float = 0.0


class Links:
    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Endpoint, _History] = WeakKeyDictionary()

    def is_broken(self, prefill: Endpoint, decode: Endpoint, now: float) -> bool:
        history = self._histories.get(prefill)
        run = history.unread.get(decode) if history else None
        return run is not None and run.keeps_away_from(prefill, now)

    def is_empty_handed(self, prefill: Endpoint, now: float) -> bool:
        history = self._histories.get(prefill)
        return history is not None and history.empty_handed.keeps_away_from(prefill, now)

    def record_read(self, pool: Pool, prefill: Endpoint, decode: Endpoint, now: float) -> None:
        history = self._history(prefill)
        history.read_at = now
        history.empty_handed = _Run()
        history.unread.pop(decode, None)
        report(pool, prefill, _HANDING_OVER, None)
        report(pool, decode, _READING, None)

    def record_unread(self, pool: Pool, prefill: Endpoint, decode: Endpoint, now: float) -> bool:
        """The decode server failed with the blocks and served without. Gives whether to blame the other."""
        history = self._history(prefill)
        run = history.unread.setdefault(decode, _Run())
        run.add(now)
        if run.keeps_away_from(prefill, now):
            problem = (
                f"It cannot read blocks from the prefill server {prefill.name}. Check that it can reach that "
                "server's side channel, and that both run the same version with the same settings."
            )
            report(pool, decode, _READING, problem)
        failing = sum(each.last_at > history.read_at for each in history.unread.values())
        return failing > 1 or not any(decodes(other) for other in pool.endpoints if other is not decode)

    def record_empty_handed(self, pool: Pool, prefill: Endpoint, problem: str, now: float) -> None:
        """The prefill server answered with no blocks for a request that a decode server then served."""
        run = self._history(prefill).empty_handed
        run.add(now)
        if run.keeps_away_from(prefill, now):
            report(pool, prefill, _HANDING_OVER, problem)

    def _history(self, prefill: Endpoint) -> _History:
        if (history := self._histories.get(prefill)) is None:
            history = self._histories[prefill] = _History()
        return history
