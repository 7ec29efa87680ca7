"""Seeded traffic. Requests are sent at fixed times whatever the replies do, so all routers get the same.

Rates are per server of speed 1, and set so that a router which uses the caches keeps up with room to spare.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from benchmarks.client import chat_body
from llmproxy.sim.tokens import TOKEN_BYTES, reply_text

# A role and the pieces of its content. Calls share the pieces, which are joined only to be sent.
Message = tuple[str, tuple[str, ...]]

_WORDS = (
    "the of and to in is that for on with as by from at or an this which server cache token request queue "
    "model answer system report table value result error window market river garden history question because"
)


@dataclass(frozen=True, slots=True)
class Call:
    at: float
    messages: tuple[Message, ...]
    max_tokens: int
    # Outside traffic goes straight to this server, past the router, and is not measured.
    server: int | None = None

    def body(self) -> bytes:
        return chat_body(((role, "".join(pieces)) for role, pieces in self.messages), self.max_tokens)


@dataclass(frozen=True)
class Scale:
    servers: int = 8
    seconds: float = 75
    load: float = 1
    seed: int = 1


@dataclass(frozen=True)
class Workload:
    name: str
    speeds: list[float]
    calls: list[Call]


class Dice(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._prose = " ".join(self.choices(_WORDS.split(), k=50_000))

    def text(self, tokens: int) -> str:
        """Prose that shares no prefix with any other."""
        start = self.randrange(len(self._prose) // 2)
        return f"{self.getrandbits(48):012x} {self._prose[start : start + tokens * TOKEN_BYTES]}"[
            : tokens * TOKEN_BYTES
        ]

    def size(self, median: int) -> int:
        return max(4, round(median * min(4, self.lognormvariate(0, 0.6))))

    def message(self, role: str, median_tokens: int) -> Message:
        return role, (self.text(self.size(median_tokens)),)

    def arrivals(self, rate: float, end: float, start: float = 0) -> Iterator[float]:
        while (start := start + self.expovariate(rate)) < end:
            yield start


def _dialogue(
    dice: Dice, at: float, messages: tuple[Message, ...], *, question: int, answer: int, pause: float
) -> Iterator[Call]:
    for _ in range(dice.randint(3, 9)):
        tokens = dice.size(answer)
        yield Call(at, messages, tokens)
        messages += (("assistant", (reply_text(0, tokens),)), dice.message("user", question))
        at += 1 + 0.015 * tokens + dice.expovariate(1 / pause)


def _chat(dice: Dice, scale: Scale, capacity: float) -> Iterator[Call]:
    """Conversations that each open with a document of their own."""
    system = ("system", (dice.text(200),))
    for at in dice.arrivals(0.45 * capacity, scale.seconds):
        yield from _dialogue(
            dice, at, (system, dice.message("user", 5000)), question=300, answer=120, pause=2
        )


def _agents(dice: Dice, scale: Scale, capacity: float) -> Iterator[Call]:
    """Tool loops under long system prompts, some popular, and more of them than one server can cache."""
    systems = [("system", (dice.text(dice.randint(8000, 16_000)),)) for _ in range(5 * scale.servers)]
    popularity = [rank**-0.8 for rank in range(1, len(systems) + 1)]
    for at in dice.arrivals(0.5 * capacity, scale.seconds):
        opening = (dice.choices(systems, popularity)[0], dice.message("user", 400))
        yield from _dialogue(dice, at, opening, question=700, answer=60, pause=0.5)


def _hot_prefix(dice: Dice, scale: Scale, capacity: float) -> Iterator[Call]:
    """Four requests in five share one prefix, and are far more than one server can take."""
    hot = ("system", (dice.text(8000),))
    for at in dice.arrivals(4.2 * capacity, scale.seconds):
        system = hot if dice.random() < 0.8 else dice.message("system", 3000)
        yield Call(at, (system, dice.message("user", 1200)), dice.size(100))


def _bursty(dice: Dice, scale: Scale, capacity: float) -> Iterator[Call]:
    """Chat, while a quarter of the servers take bursts of work that the router does not see."""
    yield from _chat(dice, scale, 0.85 * capacity)
    for server in range(max(1, scale.servers // 4)):
        start = dice.uniform(0, 8)
        while start < scale.seconds:
            for at in dice.arrivals(8 * scale.load, start + 2.5, start):
                yield Call(at, (dice.message("user", 3000),), dice.size(200), server)
            start += dice.uniform(8, 16)


_Traffic = Callable[[Dice, Scale, float], Iterator[Call]]

# Each workload's traffic, and the speeds that its servers take in turn.
WORKLOADS: Mapping[str, tuple[_Traffic, tuple[float, ...]]] = MappingProxyType(
    {
        "chat": (_chat, (1,)),
        "agents": (_agents, (1,)),
        "hot-prefix": (_hot_prefix, (1,)),
        "unequal-fleet": (_chat, (1.25, 0.5)),
        "outside-bursts": (_bursty, (1,)),
    }
)


def build_workload(name: str, scale: Scale) -> Workload:
    traffic, pattern = WORKLOADS[name]
    speeds = [pattern[server % len(pattern)] for server in range(scale.servers)]
    calls = [
        call for call in traffic(Dice(scale.seed), scale, sum(speeds) * scale.load) if call.at < scale.seconds
    ]
    return Workload(name, speeds, sorted(calls, key=lambda call: call.at))
