"""One data-parallel rank: an engine, run against the clock."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from llmproxy.sim.bodies import Body
from llmproxy.sim.engine import Engine
from llmproxy.sim.sequence import Ending, Sequence
from llmproxy.sim.settings import SimSettings

# Late timers are made up for, so that a busy machine does not slow the model, but a frozen process
# does not wake to find its work done.
_MAX_LAG = 0.25
_MAX_STEPS_AT_ONCE = 256


@dataclass
class TransferTotals:
    completed: int = 0
    seconds: float = 0.0
    bytes: int = 0
    failed: int = 0
    expired: int = 0
    late_notifications: int = 0


class Rank:
    """Whatever may give the engine work goes through here, so that an idle engine wakes."""

    def __init__(self, settings: SimSettings, index: int) -> None:
        self.index = index
        self.engine_id = str(uuid.uuid4())
        self.engine = Engine(settings)
        self.transfers = TransferTotals()
        self.link_free_at = 0.0
        self.publish: Callable[[list[Body]], None] = lambda events: None
        self._halted = False
        self._timer: asyncio.Handle | None = None
        self._step_ends: float | None = None

    @property
    def load(self) -> float:
        """This is the score by which vLLM balances its ranks. A queue weighs more as the cache fills."""
        waiting = len(self.engine.queued)
        pressure = 6 * max(0, self.engine.cache.usage - 0.5)
        return len(self.engine.running) + waiting * (1 + pressure)

    def add(self, sequence: Sequence) -> None:
        self.engine.add(sequence)
        self._run()

    def abort(self, sequence: Sequence, ending: Ending = Ending.ABORTED) -> None:
        if not sequence.finished:
            self.engine.abort(sequence, ending)
            self._send_events()
            self._run()

    def unblock(self, sequence: Sequence) -> None:
        sequence.blocked = False
        self._run()

    def receive(self, sequence: Sequence, *, intact: bool) -> None:
        self.engine.receive(sequence, intact=intact)
        self._run()

    def recompute(self, sequence: Sequence) -> None:
        self.engine.recompute(sequence)
        self._run()

    def release(self, sequence: Sequence) -> None:
        self.engine.release(sequence)
        self._run()

    def halt(self, ending: Ending) -> None:
        """Ends what is in progress. Requests that come later wait for `resume`."""
        self._halted = True
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._step_ends = None
        for sequence in self.engine.queued + self.engine.running:
            self.engine.abort(sequence, ending)

    def resume(self) -> None:
        self._halted = False
        self._run()

    def _run(self) -> None:
        if self._timer is None and not self._halted:
            self._timer = asyncio.get_running_loop().call_soon(self._advance)

    def _send_events(self) -> None:
        """As in vLLM, events leave only after a step, so an idle engine keeps a reset to itself."""
        if self.engine.events and (events := self.engine.events.take()):
            self.publish(events)

    def _advance(self) -> None:
        now = time.monotonic()
        clock = now if self._step_ends is None else max(self._step_ends, now - _MAX_LAG)
        for _ in range(_MAX_STEPS_AT_ONCE):
            if self._step_ends is not None:
                self.engine.end_step()
                self._send_events()
            seconds = self.engine.begin_step()
            if seconds is None:
                self._timer = None
                self._step_ends = None
                return
            clock += seconds
            self._step_ends = clock
            if clock > now:
                break
        self._timer = asyncio.get_running_loop().call_later(max(0, clock - now), self._advance)
