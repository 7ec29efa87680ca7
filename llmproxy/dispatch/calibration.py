"""Now and then has an engine count a prompt, so that estimates learn though no reply reports usage."""

from dataclasses import dataclass
from itertools import count

from llmproxy.clock import Clock
from llmproxy.contract import COUNT_TIMEOUT
from llmproxy.protocol.prompt import Prompt
from llmproxy.tenants.estimates import ModelEstimates

MAX_BODY = 2**20
_MAX_TOKENS = 2 * MAX_BODY  # A larger count cannot be true.
_MAX_AT_ONCE = 8  # Each holds a body and a connection.
# A key's first prompts are counted one after another. All later counts share one pause between them.
_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_TAKEN = 20  # This keeps long prompts from occupying the engine's tokenizer.
_PAUSE_AFTER_FAILURE = 60.0


@dataclass(slots=True)
class PromptCount:
    estimates: ModelEstimates  # Those that learn from it.
    key: str
    prompt: Prompt
    started_at: float
    tokens: int = 0  # It stays 0 unless the engine was asked, and has answered.


class Calibration:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._numbers = count(1)
        self._counting: dict[int, PromptCount] = {}
        self._paused_until = 0.0

    def begin_if_due(self, count: PromptCount) -> int:
        """Gives the number under which a relay is to report the count, or 0 if none is due."""
        now, estimates = count.started_at, count.estimates
        if now < estimates.next_count_at or not (now >= self._paused_until or estimates.is_new_to(count.key)):
            return 0
        # A count is never reported if its request or its relay ends first.
        self._counting = {
            n: each for n, each in self._counting.items() if each.started_at > now - COUNT_TIMEOUT
        }
        if len(self._counting) >= _MAX_AT_ONCE:
            return 0
        estimates.next_count_at = now + COUNT_TIMEOUT
        self._counting[number := next(self._numbers)] = count
        return number

    def take(self, number: int, status: int, tokens: int) -> None:
        if (count := self._counting.pop(number, None)) is None:
            return
        now, estimates = self._clock(), count.estimates
        if 0 < tokens <= _MAX_TOKENS:
            count.tokens = tokens
            estimates.observe_prompt(count.key, count.prompt, tokens)
            estimates.next_count_at = now
            self._paused_until = now + max(
                (now - count.started_at) * _PAUSE_PER_SECOND_TAKEN, _SHORTEST_PAUSE
            )
        elif status == 400:
            # The request was at fault, and one client's mistakes must not stop the learning for long.
            estimates.next_count_at = now + _SHORTEST_PAUSE
        else:
            estimates.next_count_at = now + _PAUSE_AFTER_FAILURE
