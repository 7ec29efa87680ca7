"""The conversations of a tool-using agent, which sends its whole history at every turn."""

from collections.abc import Iterator

from benchmarks.chats import Chat, Message, build_chat
from benchmarks.randomness import TrafficRandom
from llmproxy.sim.tokens import TOKEN_BYTES

# These sizes are in tokens. All agents share the system prompt, and the next three are medians.
_SYSTEM_PROMPT = 3000
_TASK = 5000
_TOOL_RESULT = 600
_REPLY = 80
# A task is finished when its history reaches a length in this range.
_FINAL_HISTORY = (24_000, 48_000)
LONGEST_REQUEST = 50_000


def agent_turns(seed: int, number: int) -> Iterator[Chat]:
    """Gives an agent's requests, task after task. They do not depend on the router or on the clock."""
    system = ("system", TrafficRandom(seed).text(_SYSTEM_PROMPT))
    rng = TrafficRandom(f"{seed} agent {number}")
    # The first task is partly done already, so that the crowd starts in its steady state.
    done = rng.random()
    while True:
        history = [system, rng.message("user", _TASK)]
        final_length = rng.randint(*_FINAL_HISTORY)
        start_length = _length(history) + done * (final_length - _length(history))
        while _length(history) < start_length:
            history += [rng.message("assistant", _REPLY), rng.message("user", _TOOL_RESULT)]
        while _length(history) < final_length:
            chat = build_chat(history, rng.size(_REPLY))
            yield chat
            history += [("assistant", chat.text), rng.message("user", _TOOL_RESULT)]
        done = 0


def _length(history: list[Message]) -> int:
    return sum(len(content) for _, content in history) // TOKEN_BYTES
