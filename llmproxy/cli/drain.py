"""`llmproxy drain` stops new requests to one endpoint, and can wait for its last one to end."""

import argparse
import time
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.errors import CommandError

_DEFAULT_TIMEOUT = 600.0
_POLL_INTERVAL = 0.5


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("endpoint", metavar="ENDPOINT", help="its name in `llmproxy status`, or its URL")
    parser.add_argument("--pool", default="", help="needed when several pools have such an endpoint")
    add_admin_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_endpoint_arguments(parser)
    parser.add_argument("--wait", action="store_true", help="return only when it has no request left")
    parser.add_argument(
        "--timeout",
        metavar="DURATION",
        type=_seconds,
        help="how long --wait waits before it fails (default: 10m)",
    )


def run(args: argparse.Namespace) -> int:
    if args.timeout is not None and not args.wait:
        raise CommandError("--timeout limits --wait; pass both")
    endpoint = call_admin(args, "POST", "/api/drain", endpoint=args.endpoint, pool=args.pool)
    print(f"{endpoint['name']} is draining, with {endpoint['in_flight']} in flight.", flush=True)
    if args.wait:
        _wait_until_empty(args, endpoint["pool"], endpoint["name"])
        print(f"{endpoint['name']} has no requests left.")
    return 0


def _wait_until_empty(args: argparse.Namespace, pool: str, name: str) -> None:
    timeout = _DEFAULT_TIMEOUT if args.timeout is None else args.timeout
    started = time.monotonic()
    reported = ""
    while left := _requests_left(args, pool, name):
        waited = time.monotonic() - started
        if waited >= timeout:
            raise CommandError(f"{name} is not empty after {timeout:g} s, and stays drained: {left}")
        if left != reported:
            print(f"{waited:.0f} s: {left}", flush=True)
            reported = left
        time.sleep(min(_POLL_INTERVAL, timeout - waited))


def _requests_left(args: argparse.Namespace, pool: str, name: str) -> str:
    """Says who has requests on the endpoint. The result is empty when nobody has."""
    listed = call_admin(args, "GET", "/api/endpoints")["endpoints"]
    endpoint = next((each for each in listed if (each["pool"], each["name"]) == (pool, name)), None)
    if endpoint is None:
        return ""  # One that has left discovery is listed until its last request ends.
    if not endpoint["drained"]:
        raise CommandError(f"{name} is no longer drained: it was restored, or the gateway restarted")
    left = ", ".join(f"{count} {source}" for source, count in _counts(endpoint).items() if count)
    if not left and endpoint["running"] is None:
        print(f"The metrics of {name} cannot be read, so other clients' requests are not counted.")
    return left


def _counts(endpoint: dict[str, Any]) -> dict[str, int]:
    ours = endpoint["in_flight"]
    peers = endpoint.get("peer_in_flight", 0)  # An older gateway does not say.
    # The engine's gauges also show other clients, and replicas that share no state with this one.
    on_engine = (endpoint["running"] or 0) + (endpoint["waiting"] or 0)
    return {
        "from this gateway": ours,
        "from other replicas": peers,
        "more on the engine": max(on_engine - ours - peers, 0),
    }


def _seconds(text: str) -> float:
    from llmproxy.config.values import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
