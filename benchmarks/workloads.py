"""Seeded traffic. Requests are sent at fixed times whatever the replies do, so all routers get the same.

Rates are per server of speed 1, and set so that a router which uses the caches keeps up with room to spare.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from benchmarks.chats import Chat, build_chat
from benchmarks.randomness import TrafficRandom
from llmproxy.planning.replay.text import Prompts
from llmproxy.planning.trace import BLOCK_TOKENS, read_trace
from llmproxy.sim.settings import SimSettings

# A trace's longer requests are clipped to what the simulated servers accept.
_MAX_REPLY = 4096
_MAX_PROMPT = SimSettings.max_model_len - _MAX_REPLY - BLOCK_TOKENS

# A turn is a role and then the pieces of its content. Calls share the pieces, to save memory.
Turn = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Call:
    at: float
    messages: tuple[Turn, ...]
    max_tokens: int
    # Outside traffic goes straight to this server, past the router, and is not measured.
    server: int | None = None

    def chat(self) -> Chat:
        return build_chat(((role, "".join(pieces)) for role, *pieces in self.messages), self.max_tokens)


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


def _dialogue(
    rng: TrafficRandom, at: float, messages: tuple[Turn, ...], *, question: int, answer: int, pause: float
) -> Iterator[Call]:
    for _ in range(rng.randint(3, 9)):
        tokens = rng.size(answer)
        call = Call(at, messages, tokens)
        yield call
        messages += (("assistant", call.chat().text), rng.message("user", question))
        at += 1 + 0.015 * tokens + rng.expovariate(1 / pause)


def _chat(rng: TrafficRandom, scale: Scale, capacity: float) -> Iterator[Call]:
    """Conversations that each open with a document of their own."""
    system = ("system", rng.text(200))
    for at in rng.arrivals(0.9 * capacity, scale.seconds):
        yield from _dialogue(rng, at, (system, rng.message("user", 5000)), question=300, answer=120, pause=2)


def _agents(rng: TrafficRandom, scale: Scale, capacity: float) -> Iterator[Call]:
    """Tool loops under long system prompts, some popular, and more of them than one server can cache."""
    systems = [("system", rng.text(rng.randint(8000, 16_000))) for _ in range(5 * scale.servers)]
    popularity = [rank**-0.8 for rank in range(1, len(systems) + 1)]
    for at in rng.arrivals(capacity, scale.seconds):
        opening = (rng.choices(systems, popularity)[0], rng.message("user", 400))
        yield from _dialogue(rng, at, opening, question=700, answer=60, pause=0.5)


def _hot_prefix(rng: TrafficRandom, scale: Scale, capacity: float) -> Iterator[Call]:
    """Four requests in five share one prefix, and are far more than one server can take."""
    hot = ("system", rng.text(8000))
    for at in rng.arrivals(8.4 * capacity, scale.seconds):
        system = hot if rng.random() < 0.8 else rng.message("system", 3000)
        yield Call(at, (system, rng.message("user", 1200)), rng.size(100))


def _bursty(rng: TrafficRandom, scale: Scale, capacity: float) -> Iterator[Call]:
    """Chat, while a quarter of the servers take bursts of work that the router does not see."""
    yield from _chat(rng, scale, 0.85 * capacity)
    for server in range(max(1, scale.servers // 4)):
        start = rng.uniform(0, 8)
        while start < scale.seconds:
            for at in rng.arrivals(16 * scale.load, start + 2.5, start):
                yield Call(at, (rng.message("user", 3000),), rng.size(200), server)
            start += rng.uniform(8, 16)


def _evicting(rng: TrafficRandom, scale: Scale, capacity: float) -> Iterator[Call]:
    """Agents, while a batch job that the router does not see gives each server in turn 24 long documents."""
    yield from _agents(rng, scale, 0.6 * capacity)
    for turn, start in enumerate(range(1, int(scale.seconds), 5)):
        for index in range(24):
            yield Call(start + index / 5, (rng.message("user", 5000),), rng.size(30), turn % scale.servers)


_Traffic = Callable[[TrafficRandom, Scale, float], Iterator[Call]]

# This gives each workload's traffic, and the speeds that its servers take in turn.
WORKLOADS: Mapping[str, tuple[_Traffic, tuple[float, ...]]] = MappingProxyType(
    {
        "chat": (_chat, (1,)),
        "agents": (_agents, (1,)),
        "hot-prefix": (_hot_prefix, (1,)),
        "unequal-fleet": (_chat, (1.25, 0.5)),
        "outside-bursts": (_bursty, (1,)),
        "outside-batch": (_evicting, (1,)),
    }
)


def build_workload(name: str, scale: Scale) -> Workload:
    traffic, pattern = WORKLOADS[name]
    speeds = [pattern[server % len(pattern)] for server in range(scale.servers)]
    calls = [
        call
        for call in traffic(TrafficRandom(scale.seed), scale, sum(speeds) * scale.load)
        if call.at < scale.seconds
    ]
    return Workload(name, speeds, sorted(calls, key=lambda call: call.at))


def trace_workload(path: Path, scale: Scale) -> Workload:
    """Takes the trace's first `scale.seconds`, after `scale.load` has divided its times."""
    trace = read_trace(path)
    prompts = Prompts(trace, str(scale.seed))
    calls = []
    for index, line in enumerate(trace):
        if (at := line.timestamp / 1000 / scale.load) >= scale.seconds:
            break
        prompt = prompts.text(index, min(line.input_length, _MAX_PROMPT))
        calls.append(Call(at, (("user", prompt),), max(1, min(line.output_length, _MAX_REPLY))))
    return Workload(path.name.removesuffix(".gz").removesuffix(".jsonl"), [1] * scale.servers, calls)
