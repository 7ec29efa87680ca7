"""Now and then asks an engine to count a prompt, so that estimates learn though no reply reports usage."""

from dataclasses import dataclass
from time import monotonic

from llmproxy.fleet.endpoint import Endpoint
from llmproxy.fleet.lease import Lease
from llmproxy.protocol.prompt import Prompt
from llmproxy.protocol.replies.document import parse_object
from llmproxy.relay.sending import Sender
from llmproxy.tasks import Tasks
from llmproxy.tenants.estimates import ModelEstimates

_MAX_BODY = 2**20
_MAX_TOKENS = 2 * _MAX_BODY  # A larger count cannot be true.
_MAX_AT_ONCE = 8  # Each holds a body and a connection.
_TIMEOUT = 10.0
# A key's first prompts are counted one after another. All later counts share one pause between them.
_SHORTEST_PAUSE = 1.0
_PAUSE_PER_SECOND_TAKEN = 20  # This keeps long prompts from occupying the engine's tokenizer.
_PAUSE_AFTER_FAILURE = 60.0


@dataclass(slots=True)
class PromptCount:
    estimates: ModelEstimates  # Those that learn from it.
    key: str
    prompt: Prompt
    tokens: int = 0  # It stays 0 unless the engine was asked, and has answered.


class Calibration:
    def __init__(self) -> None:
        self._tasks = Tasks()
        self._counting: set[ModelEstimates] = set()
        self._paused_until = 0.0

    def count_if_due(self, count: PromptCount, sender: Sender, lease: Lease, body: bytes) -> None:
        """The count runs beside the request, which never waits for it."""
        if self._is_due(count) and count.prompt.plain and len(body) <= _MAX_BODY and _is_vllm(lease.endpoint):
            self._counting.add(count.estimates)
            self._tasks.start(self._count(count, sender, lease, body))

    async def close(self) -> None:
        await self._tasks.close()

    def _is_due(self, count: PromptCount) -> bool:
        now = monotonic()
        estimates = count.estimates
        if estimates in self._counting or len(self._counting) >= _MAX_AT_ONCE:
            return False
        return now >= estimates.next_count_at and (
            now >= self._paused_until or estimates.is_new_to(count.key)
        )

    async def _count(self, count: PromptCount, sender: Sender, lease: Lease, body: bytes) -> None:
        estimates = count.estimates
        started = monotonic()
        try:
            # vLLM takes a chat or completions request here as it is, and ignores its other members.
            page = await sender.ask_aside(lease, "/tokenize", body, _TIMEOUT)
        finally:
            self._counting.remove(estimates)
        now = monotonic()
        tokens = (parse_object(page.body) or {}).get("count") if page.status == 200 else None
        if type(tokens) is int and 0 < tokens <= _MAX_TOKENS:
            count.tokens = tokens
            estimates.observe_prompt(count.key, count.prompt, tokens)
            self._paused_until = now + max((now - started) * _PAUSE_PER_SECOND_TAKEN, _SHORTEST_PAUSE)
        elif page.status == 400:
            # The request was at fault, and one client's mistakes must not stop the learning for long.
            estimates.next_count_at = now + _SHORTEST_PAUSE
        else:
            estimates.next_count_at = now + _PAUSE_AFTER_FAILURE


def _is_vllm(endpoint: Endpoint) -> bool:
    """Other servers have no `/tokenize`, or mean something else by it."""
    listed = next(iter((endpoint.models or {}).values()), None)
    return listed is not None and listed.entry.get("owned_by") == "vllm"
