"""The requests that a simulation sends: those of a recording, or those of more users of the same kind."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmproxy.planning.plan.prompts import Blocks, blocks_of
from llmproxy.planning.trace import Line, previous_turns

# If more than this share of next turns came before the last reply had ended, clients keep to a timetable.
_IMPATIENT = 0.02
# A prefix that this many conversations go on from is the application's, such as a system prompt.
_COMMON = 3
# A new user begins within this many seconds of the one that it is modelled on. So they do not move in step,
# and yet the busy times stay as busy.
_SPREAD = 30.0
_COPY_SHIFT = 64  # A copy's number goes above all bits of a block.


@dataclass(slots=True)
class Request:
    line: Line
    blocks: Blocks
    at: float  # It is not sent before so many seconds have passed.
    # Nor is it sent until `pause` seconds after the request of this index has ended.
    after: int | None
    pause: float
    warm: int = 0  # These tokens were in a cache before the recording began.
    copy: int = 0

    @property
    def output(self) -> int:
        """The tokens of each of its sequences."""
        return max(self.line.output_length // self.line.sequences, 1)

    @property
    def is_timed(self) -> bool:
        """Whether its first token counts. Background work is meant to wait."""
        return self.line.first_token_ms is not None and self.line.criticality != "background"


def requests_of(trace: Sequence[Line]) -> list[Request]:
    """A next turn waits for the last reply and then pauses as it did, unless the clients are seen not to."""
    previous = [None] * len(trace) if _keeps_timetable(trace) else previous_turns(trace)
    requests = []
    for line, blocks, after in zip(trace, blocks_of(trace), previous, strict=True):
        pause = 0 if after is None else line.timestamp - trace[after].timestamp - (trace[after].total_ms or 0)
        at = (line.timestamp - trace[0].timestamp) / 1000
        requests.append(Request(line, blocks, at, after, pause / 1000))
    return requests


def _keeps_timetable(trace: Sequence[Line]) -> bool:
    last: dict[int | str | None, Line] = {}
    turns = early = 0
    for line in trace:
        before = last.get(line.conversation) if line.conversation is not None else None
        if before and line.input_length > line.shared_length >= before.input_length:
            turns += 1
            early += line.timestamp < before.timestamp + (before.total_ms or 0)
        last[line.conversation] = line
    return early > _IMPATIENT * turns


def grown(requests: Sequence[Request], growth: float) -> list[Request]:
    """Gives the requests of `growth` times the users. New ones share system prompts, but no history."""
    common = _common_blocks(requests)
    users = _users(requests, common)
    span = requests[-1].at
    spread, draws = min(_SPREAD, span / 10), random.Random(1)
    result: list[Request] = []
    for copy in range(math.ceil(growth)):
        share = min(growth - copy, 1)
        # These are evenly spaced, so that a share of the users brings that share of the load at all times.
        shifts = {
            user: draws.uniform(-spread, spread) if copy else 0.0
            for place, user in enumerate(dict.fromkeys(users))
            if math.ceil((place + 1) * share) > math.ceil(place * share)
        }
        places: dict[int, int] = {}
        renamed: dict[int, int] = {block: block for block in common}
        for index, (request, user) in enumerate(zip(requests, users, strict=True)):
            if user in shifts:
                places[index] = len(result)
                blocks = tuple(
                    renamed.setdefault(each, each | copy << _COPY_SHIFT) for each in request.blocks
                )
                after = None if request.after is None else places[request.after]
                # Reflecting the time at both ends keeps the load even.
                at = abs(request.at + shifts[user])
                at = min(at, 2 * span - at)
                result.append(replace(request, blocks=blocks, at=at, after=after, copy=copy))
    return result


def _common_blocks(requests: Sequence[Request]) -> set[int]:
    """Conversations are not always known. But one's prompts only grow, and those of many do not."""
    seen: set[int] = set()
    last_to_fork: dict[int, Line] = {}
    conversations = Counter[int]()
    common: set[int] = set()
    for request in requests:
        line, blocks = request.line, request.blocks
        known = sum(block in seen for block in blocks)
        seen.update(blocks[known:])
        if not known:
            continue
        fork = blocks[known - 1]
        last, last_to_fork[fork] = last_to_fork.get(fork), line
        is_other = last is None or line.conversation is None or line.conversation != last.conversation
        if is_other and (last is None or line.input_length <= last.input_length):
            conversations[fork] += 1
            if conversations[fork] == _COMMON:
                common.update(blocks[:known])
    return common


def _users(requests: Sequence[Request], common: set[int]) -> list[int]:
    """Gives a number for each request. Those of one conversation, or with one history, have the same."""
    by_conversation: dict[int | str, int] = {}
    by_history: dict[int, int] = {}
    users = []
    for index, request in enumerate(requests):
        own = next((block for block in request.blocks if block not in common), None)
        user = index if own is None else by_history.setdefault(own, index)
        if (conversation := request.line.conversation) is not None:
            user = by_conversation.setdefault(conversation, user)
        users.append(user)
    return users
