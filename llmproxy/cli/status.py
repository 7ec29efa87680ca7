"""`llmproxy status` prints a running gateway's pools and endpoints."""

import argparse
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.cli.tables import percent, table
from llmproxy.telemetry.printable import printable

_POOL_COLUMNS = ("POOL", "READY", "IN FLIGHT", "QUEUED", "HELD", "PHASE", "SCHEDULER", "MODELS")
_ENDPOINT_COLUMNS = ("POOL", "ENDPOINT", "STATE", "IN FLIGHT", "WAITING", "KV USE", "CACHE HITS", "TOPOLOGY")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin_arguments(parser)


def run(args: argparse.Namespace) -> int:
    fleet = call_admin(args, "GET", "/api/endpoints")
    endpoints = fleet["endpoints"]
    # An older gateway reports neither problems nor held requests.
    for problem in fleet.get("problems", ()):
        print(f"Warning: {printable(problem)}", end="\n\n")
    print(table([_POOL_COLUMNS, *(_pool_row(pool, endpoints) for pool in fleet["pools"])]), end="\n\n")
    print(table([_ENDPOINT_COLUMNS, *map(_endpoint_row, endpoints)]) if endpoints else "No endpoints.")
    return 0


def _pool_row(pool: dict[str, Any], endpoints: list[dict[str, Any]]) -> tuple[object, ...]:
    total = sum(endpoint["pool"] == pool["name"] for endpoint in endpoints)
    more = pool["model_count"] - len(pool["models"])
    models = ", ".join(pool["models"]) + (f" and {more} more" if more else "")
    held = ", ".join(f"{count} for {reason}" for reason, count in pool.get("held", {}).items() if count)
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
