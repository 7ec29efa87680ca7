"""The gateway's verdict on itself, which the dashboard, `status` and `doctor` all show.

It is a function of the description that all replicas have given of the fleet, and of the last minute's
requests. Nothing is decided by it.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

from llmproxy.admin.history import Tally
from llmproxy.admin.served_models import in_words
from llmproxy.admin.speeds import Measure, slowness
from llmproxy.admin.waits import Waits
from llmproxy.fleet.health import State
from llmproxy.fleet.roles import Role

# A shorter wait is a burst, which any fleet has.
FULL_AFTER = 2.0
_FULL_SHARE = 0.75  # Queues on a smaller share of a model's servers leave room on the others.
_NOTABLE_FAILURES = 3
_NOTABLE_FAILURE_SHARE = 0.05
_KEYS_NAMED = 5
# These are no sign that the fleet is too small.
_PATIENT_WAITS = ("background", "wake", "plugin")
# A pool that scales from zero is meant to have no server in its other phases.
_SERVING_PHASES = (None, "awake", "unready")
_MEASURES = MappingProxyType(
    {Measure.FIRST_TOKEN: "a first token", Measure.REPLY: "a reply", Measure.HUNDRED_TOKENS: "100 tokens"}
)

Json = Mapping[str, Any]


class Severity(StrEnum):
    """The worst comes first."""

    FAULT = "fault"
    WARNING = "warning"
    NOTE = "note"


class Problem(NamedTuple):
    severity: Severity
    kind: str
    text: str
    pool: str | None = None
    endpoints: tuple[str, ...] = ()  # If it names any, the text is about each of them.


def is_serving(endpoint: Json) -> bool:
    """A server with the wrong key or path passes its probes, so its state alone says too little."""
    return endpoint["state"] == State.READY and not endpoint["misconfigured"]


def assess(fleet: Json, last_minute: Tally) -> dict[str, Any]:
    problems = [
        Problem(Severity.WARNING if text == fleet["partial"] else Severity.FAULT, "gateway", text)
        for text in fleet["problems"]
    ]
    members: dict[str, list[Json]] = {pool["name"]: [] for pool in fleet["pools"]}
    for endpoint in fleet["endpoints"]:
        members.setdefault(endpoint["pool"], []).append(endpoint)
    for pool in fleet["pools"]:
        endpoints = members[pool["name"]]
        problems += _lack_of_servers(pool, endpoints)
        problems += _waiting(pool, endpoints)
        problems += _of_endpoints(pool, endpoints)
    problems += _of_requests(last_minute)
    problems.sort(key=lambda problem: list(Severity).index(problem.severity))
    return {
        "label": _label(problems, len(fleet["pools"])),
        "problems": [problem._asdict() for problem in problems],
        "load": _load(fleet, problems),
        "slowest": _slowest(fleet["endpoints"]),
    }


def _label(problems: Sequence[Problem], pools: int) -> str:
    if sum(problem.kind == "pool_down" for problem in problems) == pools:
        return "Down"
    severities = {problem.severity for problem in problems}
    if Severity.FAULT in severities:
        return "Degraded"
    if any(problem.kind == "full" for problem in problems):
        return "Full"
    return "Needs attention" if Severity.WARNING in severities else "Healthy"


# Pools.


def _lack_of_servers(pool: Json, endpoints: Sequence[Json]) -> Iterator[Problem]:
    name = pool["name"]
    serving = [each for each in endpoints if is_serving(each)]
    is_drained = bool(endpoints) and all(each["drained"] for each in endpoints)
    if pool["phase"] not in _SERVING_PHASES and not is_drained:
        return
    if any(each["role"] != Role.PREFILL for each in serving):
        if models := pool["unserved_models"]:
            text = (
                f"No endpoint of the pool {name} can serve {in_words(models)}, so those requests fail. "
                "Restore or start a server that has it."
            )
            yield Problem(Severity.FAULT, "model_down", text, name)
        return
    if not endpoints:
        cause = "it has no endpoints"
    elif is_drained:
        cause = "all of its endpoints are drained"
    elif serving:
        cause = "only its prefill servers are ready"
    elif pool["ready"]:
        cause = "its endpoints have the wrong key or path"
    else:
        cause = "none of its endpoints is ready"
    yield Problem(Severity.FAULT, "pool_down", f"The pool {name} cannot serve: {cause}.", name)


def _waiting(pool: Json, endpoints: Sequence[Json]) -> Iterator[Problem]:
    name, here = pool["name"], _waits_here(pool)
    working = [each for each in endpoints if is_serving(each) and not each["is_silent"]]
    if here.longest_s >= FULL_AFTER or _engines_are_full(working):
        waits = here.plus(_waits_in_engines(working))
        text = f"The pool {name} is full: {_say(waits)}. Add servers, or limit the keys that send the most."
        yield Problem(Severity.WARNING, "full", text, name)
    if wake := pool["waits"].get("wake"):
        yield Problem(Severity.NOTE, "waking", f"The pool {name} is not awake: {_say(Waits(**wake))}.", name)


def _engines_are_full(endpoints: Sequence[Json]) -> bool:
    by_work: dict[tuple[str, str], list[Json]] = {}
    for endpoint in endpoints:
        by_work.setdefault((endpoint["model"], endpoint["role"]), []).append(endpoint)
    for servers in by_work.values():
        queueing = [each for each in servers if each["waiting"]]
        # Others' requests can saturate an engine while none of ours waits there to be timed.
        is_long = any(each["engine_wait_s"] >= FULL_AFTER for each in queueing)
        if len(queueing) >= _FULL_SHARE * len(servers) and (is_long or all(e["saturated"] for e in queueing)):
            return True
    return False


def _waits_here(pool: Json, left_out: Sequence[str] = _PATIENT_WAITS) -> Waits:
    total = Waits()
    for reason, waits in pool["waits"].items():
        if reason not in left_out:
            total = total.plus(Waits(**waits))
    return total


def _waits_in_engines(endpoints: Sequence[Json]) -> Waits:
    return Waits(
        sum(each["waiting"] or 0 for each in endpoints),
        max((each["engine_wait_s"] for each in endpoints), default=0.0),
    )


# Endpoints.


def _of_endpoints(pool: Json, endpoints: Sequence[Json]) -> Iterator[Problem]:
    """Endpoints with the same problem share one entry, so that a fault of a whole pool is one line."""
    if silent := [each for each in endpoints if each["is_silent"]]:
        text = (
            "It passes its probes but does not answer: a request has waited "
            f"{_duration(max(each['oldest_request_s'] or 0 for each in silent))}. "
            "Read the server's own log, or drain it."
        )
        yield Problem(Severity.WARNING, "silent", text, pool["name"], tuple(each["name"] for each in silent))
    names: dict[tuple[Severity, str, str], list[str]] = {}
    for endpoint in endpoints:
        for complaint in _complaints(pool, endpoint):
            names.setdefault(complaint, []).append(endpoint["name"])
    for complaint, concerned in names.items():
        yield Problem(*complaint, pool["name"], tuple(concerned))


def _complaints(pool: Json, endpoint: Json) -> Iterator[tuple[Severity, str, str]]:
    is_faulty = endpoint["health"] in (State.EJECTED, State.STARTING) or endpoint["misconfigured"]
    for place, text in enumerate(endpoint["problems"]):
        # The problem that keeps an endpoint from serving comes first. The others are advice.
        if place or not is_faulty:
            yield Severity.WARNING, "endpoint", text
        elif endpoint["state"] == State.DRAINING:
            yield Severity.WARNING, "endpoint", f"It is drained. {text}"
        elif endpoint["state"] in (State.READY, State.EJECTED):
            yield Severity.FAULT, "endpoint", text
        else:
            yield Severity.WARNING if pool["phase"] in (None, "awake") else Severity.NOTE, "endpoint", text
    if (speed := endpoint["speed"]) and speed["is_slow"]:
        text = f"It is slow: for {_MEASURES[speed['measure']]} it takes at least twice {_usual(speed)}."
        yield Severity.WARNING, "slow", text


def _slowest(endpoints: Sequence[Json]) -> dict[str, Any] | None:
    if silent := [each for each in endpoints if each["is_silent"]]:
        worst = max(silent, key=lambda each: each["silent_s"])
        text = f"It has answered nothing for {_duration(worst['silent_s'])}."
    elif timed := [each for each in endpoints if each["speed"]]:
        worst = max(timed, key=lambda each: slowness(each["speed"]))
        speed = worst["speed"]
        against = f", against {_usual(speed)}" if speed["usual_s"] else ""
        text = f"It takes {_duration(speed['seconds'])} for {_MEASURES[speed['measure']]}{against}."
    else:
        return None
    return {"pool": worst["pool"], "name": worst["name"], "text": text}


def _usual(speed: Json) -> str:
    return f"the {_duration(speed['usual_s'])} that is usual for {speed['model'] or 'its model'}"


# Requests.


def _of_requests(tally: Tally) -> Iterator[Problem]:
    if tally.errors >= max(_NOTABLE_FAILURES, _NOTABLE_FAILURE_SHARE * tally.requests):
        share = tally.errors / max(tally.requests, tally.errors)
        text = f"{share:.0%} of the last minute's requests failed. Recent failures has their messages."
        yield Problem(Severity.WARNING, "failures", text)
    refused = sorted(tally.refused.items(), key=lambda item: (-sum(item[1].values()), item[0]))
    for key, codes in refused[:_KEYS_NAMED]:
        amount, causes = _requests(sum(codes.values())), ", ".join(sorted(codes))
        text = f"The key {key} has had {amount} refused in the last minute ({causes})."
        yield Problem(Severity.NOTE, "key_refused", text)
    for key, count in sorted(tally.demoted.items(), key=lambda item: (-item[1], item[0]))[:_KEYS_NAMED]:
        text = f"The key {key} is over its budget, and has had {_requests(count)} demoted in the last minute."
        yield Problem(Severity.NOTE, "key_demoted", text)


def _load(fleet: Json, problems: Sequence[Problem]) -> dict[str, Any]:
    """It counts all requests on the servers, whoever sent them. Background work is counted apart."""
    waits = _waits_in_engines(fleet["endpoints"])
    background = 0
    for pool in fleet["pools"]:
        waits = waits.plus(_waits_here(pool, left_out=("background",)))
        background += pool["waits"].get("background", {}).get("requests", 0)
    total = sum(each["load"] for each in fleet["endpoints"]) + sum(pool["queued"] for pool in fleet["pools"])
    if any(problem.kind == "full" for problem in problems):
        level = "full"
    else:
        level = "some wait" if waits.requests else "none waits" if total else "idle"
    return {
        "level": level,
        "requests": total,
        "waiting": waits.requests,
        "longest_wait_s": waits.longest_s,
        "waiting_as_background": background,
    }


def _say(waits: Waits) -> str:
    longest = f", the longest for {_duration(waits.longest_s)}" if waits.longest_s else ""
    return f"{_requests(waits.requests)} {'waits' if waits.requests == 1 else 'wait'}{longest}"


def _requests(count: int) -> str:
    return f"{count:,} request{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
