"""Calls a pool's activator, and logs and counts the results. No fault of an activator gets past it."""

import logging
from collections import Counter
from typing import Literal

from llmproxy.scale_from_zero.activators.contract import ActivationError, ActivationTarget, Activator

log = logging.getLogger(__name__)


class Activations:
    def __init__(self, target: ActivationTarget) -> None:
        self._target = target
        self.counts: Counter[tuple[str, str]] = Counter()  # by action and result

    async def run(self, activator: Activator, action: Literal["up", "down"]) -> str:
        """Gives the cause of a failure in words that clients may read, or an empty string on success."""
        pool = self._target.pool.name
        cause = ""
        try:
            if action == "up":
                await activator.up(self._target)
            else:
                await activator.down(self._target)
        except ActivationError as error:
            log.error("Pool %s could not be scaled %s: %s", pool, action, error)
            cause = error.cause
        except Exception:
            log.exception("Pool %s could not be scaled %s", pool, action)
            cause = "its activator failed; see the proxy's log"
        self.counts[action, "failed" if cause else "ok"] += 1
        return cause

    async def is_scaled_up(self, activator: Activator | None, *, on_error: bool) -> bool:
        """Whether the back ends were started, ready or not. False if the activator has no way to tell."""
        is_up = getattr(activator, "is_up", None)
        try:
            return bool(is_up and await is_up(self._target))
        except Exception as error:
            log.warning("Cannot tell whether pool %s is scaled up: %s", self._target.pool.name, error)
            return on_error
