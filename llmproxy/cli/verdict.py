"""Words the gateway's verdict for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmproxy.cli.tables import duration

_NAMES_SHOWN = 5


def summary_rows(verdict: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    load = verdict["load"]
    facts = [f"{load['requests']:,} request{'' if load['requests'] == 1 else 's'}", load["level"]]
    if load["waiting"]:
        longest = f", the longest for {duration(load['longest_wait_s'])}" if load["longest_wait_s"] else ""
        facts.append(f"{load['waiting']:,} waiting{longest}")
    if background := load["waiting_as_background"]:
        facts.append(f"{background:,} waiting as background work")
    yield "Verdict", verdict["label"]
    yield "Load", "; ".join(facts)
    if slowest := verdict["slowest"]:
        yield "Slowest", f"{slowest['name']} (pool {slowest['pool']}): {slowest['text']}"


def problem_line(problem: Mapping[str, Any]) -> str:
    """Names the endpoints that the problem concerns, if it concerns any."""
    if not (names := problem["endpoints"]):
        return str(problem["text"])
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{', '.join(names[:_NAMES_SHOWN])}{more} (pool {problem['pool']}): {problem['text']}"
