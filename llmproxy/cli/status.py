"""`llmproxy status` prints a running gateway's verdict, pools and endpoints."""

import argparse
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.cli.tables import duration, percent, table
from llmproxy.cli.verdict import problem_line, summary_rows
from llmproxy.telemetry.printable import printable

_POOL_COLUMNS = ("POOL", "READY", "IN FLIGHT", "QUEUED", "HELD", "PHASE", "SCHEDULER", "MODELS")
_ENDPOINT_COLUMNS = ("POOL", "ENDPOINT", "STATE", "IN FLIGHT", "WAITING", "KV USE", "CACHE HITS", "TOPOLOGY")
_RANK_COLUMNS = ("POOL", "ENDPOINT", "RANK", "LOAD", "RUNNING", "WAITING", "KV USE", "CACHE SOURCE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin_arguments(parser)


def run(args: argparse.Namespace) -> int:
    fleet = call_admin(args, "GET", "/api/endpoints")
    endpoints = fleet["endpoints"]
    problems = fleet["verdict"]["problems"]
    print(table(summary_rows(fleet["verdict"])), end="\n\n")
    for problem in problems:
        if not problem["endpoints"]:
            level = "Note" if problem["severity"] == "note" else "Warning"
            print(f"{level}: {printable(problem['text'])}", end="\n\n")
    print(table([_POOL_COLUMNS, *(_pool_row(pool, endpoints) for pool in fleet["pools"])]), end="\n\n")
    print(_endpoint_table(endpoints) if endpoints else "No endpoints.")
    if ranks := [_rank_row(each, rank) for each in endpoints for rank in each["ranks"]]:
        print("\n" + table([_RANK_COLUMNS, *ranks]))
    if lines := [f"  {printable(problem_line(each))}" for each in problems if each["endpoints"]]:
        print("\nProblems:", *lines, sep="\n")
    return 0


def _endpoint_table(endpoints: list[dict[str, Any]]) -> str:
    """A column that would say the same dull thing for every endpoint is left out."""
    extra = {}
    if any(each["first_token_p50"] is not None for each in endpoints):
        extra["FIRST TOKEN"] = [duration(each["first_token_p50"]) for each in endpoints]
    if any(each["oldest_request_s"] is not None for each in endpoints):
        extra["OLDEST REQUEST"] = [duration(each["oldest_request_s"]) for each in endpoints]
    if any(each["role"] for each in endpoints):
        extra["ROLE"] = [each["role"] for each in endpoints]
    if any(each["cache_source"] == "events" for each in endpoints):
        extra["CACHE SOURCE"] = [each["cache_source"] for each in endpoints]
    rows = [(*_endpoint_row(each), *cells) for each, *cells in zip(endpoints, *extra.values(), strict=True)]
    return table([(*_ENDPOINT_COLUMNS, *extra), *rows])


def _rank_row(endpoint: dict[str, Any], rank: dict[str, Any]) -> tuple[object, ...]:
    return (
        endpoint["pool"],
        endpoint["name"],
        rank["rank"],
        rank["load"],
        rank["running"],
        rank["waiting"],
        percent(rank["kv_use"]),
        rank["cache_source"],
    )


def _pool_row(pool: dict[str, Any], endpoints: list[dict[str, Any]]) -> tuple[object, ...]:
    total = sum(endpoint["pool"] == pool["name"] for endpoint in endpoints)
    more = pool["model_count"] - len(pool["models"])
    models = ", ".join(pool["models"]) + (f" and {more} more" if more else "")
    held = ", ".join(f"{count} for {reason}" for reason, count in pool["held"].items() if count)
    return (
        pool["name"],
        f"{pool['ready']}/{total}",
        pool["in_flight"],
        pool["queued"],
        held or 0,
        pool["phase"],
        pool["scheduler"],
        models or None,
    )


def _endpoint_row(endpoint: dict[str, Any]) -> tuple[object, ...]:
    note = endpoint["reason"] or ("saturated" if endpoint["saturated"] else "")
    if endpoint["drained"] and endpoint["health"] != "ready":
        note += f"; also {endpoint['health']}"
    return (
        endpoint["pool"],
        endpoint["name"],
        endpoint["state"] + (f" ({note})" if note else ""),
        endpoint["in_flight"],
        endpoint["waiting"],
        percent(endpoint["kv_use"]),
        percent(endpoint["cache_hit_rate"]),
        ",".join(f"{name}={value}" for name, value in endpoint["attributes"].items()) or None,
    )
