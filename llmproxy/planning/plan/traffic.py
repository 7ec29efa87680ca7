"""Picks from a trace the requests of one fleet, and checks that they can support a plan."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from llmproxy.config.schema import Criticality
from llmproxy.contract import CLIENT_LEFT
from llmproxy.planning.plan.figures import Figures, Tally
from llmproxy.planning.plan.workload import Request, requests_of
from llmproxy.planning.trace import Line
from llmproxy.scheduling.presets import PRESETS

T = TypeVar("T", bound=Hashable)

_LEAST_STREAMS = 100
_MOST_FAILED = 0.1
_STEADY = 0.95  # A setting that this share of the requests met is that of the whole recording.
_MOST_LISTED = 10


class NoPlan(Exception):
    """The recording cannot support a number. The text says why, and what to do."""


@dataclass(frozen=True)
class Traffic:
    """The requests that one fleet served, and how that fleet was set up."""

    requests: list[Request]
    failed: int  # These are not among the requests, since the length of their replies is unknown.
    servers: int
    scheduler: str
    holds: bool
    max_in_flight: int | None
    cache_size: int  # As the engines reported it, or 0.
    # The dispatcher can route as it did: the fleet kept its size, and its scheduler is a preset.
    is_repeatable: bool

    @property
    def seconds(self) -> float:
        return self.requests[-1].at

    def figures(self) -> Figures:
        tally = Tally()
        for request in self.requests:
            line = request.line
            seconds = (line.first_token_ms or 0) / 1000 if request.is_timed else None
            tally.add(seconds, line.input_length, line.cached_tokens)
        return tally.figures()


def traffic_of(trace: Sequence[Line], model: int | None) -> Traffic:
    """`model` chooses among the trace's fleets. Raises `NoPlan`."""
    if all(line.total_ms is None for line in trace):
        raise NoPlan(
            "The trace has no timings, so it says nothing of the servers' speed. Send it to them with "
            "`llmproxy replay`, through a gateway that runs with `--record FILE`, and plan from that file."
        )
    lines = _one_fleet(trace, model)
    served = [line for line in lines if _was_served(line)]
    # A key's limit or a bad request turns a request away before any server is chosen, on a fleet of any size.
    failed = sum(not _was_served(line) and line.status >= 500 for line in lines)
    if failed > _MOST_FAILED * len(lines):
        raise NoPlan(
            f"{failed:,} of the {len(lines):,} requests failed, so the recording lacks much of the work that "
            "was asked for. Record again while the servers are healthy."
        )
    _check_streams(served)
    if unknown := {line.criticality for line in served} - set(Criticality):
        raise NoPlan(f"The criticality {min(unknown)!r} is not known. Use one of {', '.join(Criticality)}.")
    (servers, scheduler, holds), share = _usual((each.servers, each.scheduler, each.holds) for each in served)
    return Traffic(
        requests_of(served),
        len(lines) - len(served),
        servers or len({line.endpoint for line in served}),
        scheduler,
        holds,
        _usual(line.max_in_flight for line in served)[0] or None,
        _cache_size(served),
        share >= _STEADY and scheduler in PRESETS,
    )


def _was_served(line: Line) -> bool:
    has_run = line.status < 400 or line.status == CLIENT_LEFT
    return has_run and line.endpoint is not None and line.total_ms is not None


def _one_fleet(trace: Sequence[Line], model: int | None) -> Sequence[Line]:
    """A fleet is the engines of a pool that serve the same models, such as a model and its adapters."""
    models_of: defaultdict[tuple[int, int | None], set[tuple[int, int]]] = defaultdict(set)
    for line in filter(_was_served, trace):
        models_of[line.pool, line.endpoint].add((line.pool, line.model))
    joined: list[set[tuple[int, int]]] = []
    for models in models_of.values():
        overlapping = (each for each in joined if each & models)
        joined = [*(each for each in joined if not each & models), models.union(*overlapping)]
    fleets = [[line for line in trace if (line.pool, line.model) in models] for models in joined]
    if model is None and len(fleets) < 2:
        return fleets[0] if fleets else trace
    if model is not None:
        busiest = max(fleets, key=lambda lines: sum(line.model == model for line in lines), default=[])
        if any(line.model == model for line in busiest):
            return busiest
    counts = Counter(line.model for lines in fleets for line in lines).most_common(_MOST_LISTED)
    cause = (
        "The recording has models on separate servers" if model is None else f"No request had model {model}"
    )
    choices = ", ".join(f"{number} ({count:,} requests)" for number, count in counts)
    raise NoPlan(f"{cause}. Choose one with --model: {choices}. The gateway's log says which is which.")


def _check_streams(served: Sequence[Line]) -> None:
    timed = [line for line in served if line.first_token_ms is not None and line.is_whole]
    streams = sum(line.criticality != Criticality.BACKGROUND for line in timed)
    if streams >= _LEAST_STREAMS:
        return
    if len(served) >= 2 * _LEAST_STREAMS or (served and not streams):
        raise NoPlan(
            f"Only a stream shows when its first token came. {streams} of the {len(served):,} requests were "
            f"whole streams in the foreground, and a plan needs {_LEAST_STREAMS}. Record more streams."
        )
    raise NoPlan(
        f"The recording is too short: it has {streams} whole streams, and a plan needs {_LEAST_STREAMS}. "
        "Record for longer, at a busy time."
    )


def _cache_size(served: Sequence[Line]) -> int:
    size, _ = _usual(line.cache_size for line in served)
    sizes = [line.cache_size for line in served if line.cache_size]
    if size and sum(0.8 < each / size < 1.25 for each in sizes) < _STEADY * len(sizes):
        raise NoPlan(
            f"The servers are not alike: their caches hold from {min(sizes):,} to {max(sizes):,} tokens. "
            "Put each kind in a pool of its own, and record again."
        )
    return size


def _usual(values: Iterable[T]) -> tuple[T, float]:
    """Gives the most common value, and its share of all."""
    counts = Counter(values)
    value, count = counts.most_common(1)[0]
    return value, count / counts.total()
