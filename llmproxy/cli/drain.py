"""`llmproxy drain` stops new requests to one endpoint, and can wait for its last one to end."""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from llmproxy.cli.admin_client import AdminRefusal, Unreachable, add_admin_arguments, call_admin
from llmproxy.errors import CommandError

_DEFAULT_TIMEOUT = 600.0
_POLL_INTERVAL = 0.5
_POLL_RETRIES = 3


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("endpoint", metavar="ENDPOINT", help="its name in `llmproxy status`, or its URL")
    parser.add_argument("--pool", default="", help="needed when several pools have such an endpoint")
    add_admin_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_endpoint_arguments(parser)
    parser.add_argument("--yes", action="store_true", help="do not ask, even if it is a model's last server")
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
    endpoint = _drain(args)
    print(f"{endpoint['name']} is draining, with {endpoint['in_flight']} in flight.", flush=True)
    if args.wait:
        _wait_until_empty(args, endpoint)
        print(f"{endpoint['name']} has no requests left.")
    return 0


def _drain(args: argparse.Namespace) -> Any:
    named = {"endpoint": args.endpoint, "pool": args.pool}
    try:
        return call_admin(args, "POST", "/api/drain", **named, unless_last="1")
    except AdminRefusal as refusal:
        if refusal.code != "last_endpoint":
            raise
        print(f"llmproxy: {refusal}", file=sys.stderr)
    # A script has nobody to ask, and one that restarts a lone server means to drain it.
    if not args.yes and sys.stdin and sys.stdin.isatty():
        print(f"Drain {args.endpoint} anyway? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise CommandError(f"{args.endpoint} was not drained")
    return call_admin(args, "POST", "/api/drain", **named)


def _wait_until_empty(args: argparse.Namespace, drained: dict[str, Any]) -> None:
    name = drained["name"]
    timeout = _DEFAULT_TIMEOUT if args.timeout is None else args.timeout
    started = time.monotonic()
    reported = ""
    while left := _obstacles(args, drained):
        waited = time.monotonic() - started
        if waited >= timeout:
            raise CommandError(f"{name} is not empty after {timeout:g} s, and stays drained: {left}")
        if left != reported:
            print(f"{waited:.0f} s: {left}", flush=True)
            reported = left
        time.sleep(min(_POLL_INTERVAL, timeout - waited))


def _obstacles(args: argparse.Namespace, drained: dict[str, Any]) -> str:
    """Says who has requests on the endpoint, or may yet send it some. The result is empty when nobody may."""
    name = drained["name"]
    fleet = _poll(args)
    unknown = list(_unknowns(fleet["coverage"]))
    wanted = (drained["pool"], drained["url"])
    endpoint = next((each for each in fleet["endpoints"] if (each["pool"], each["url"]) == wanted), None)
    if endpoint is None:
        return ", ".join(unknown)  # One that has left discovery is listed until its last request ends.
    if not endpoint["drained"]:
        raise CommandError(f"{name} is no longer drained: it was restored, or the gateway restarted")
    if pending := endpoint["drain_pending"]:
        unknown.append(f"the drain has not reached {pending} of the gateway's processes")
    left = ", ".join(
        [*(f"{count} {source}" for source, count in _counts(endpoint).items() if count), *unknown]
    )
    if not left and endpoint["running"] is None:
        print(f"The metrics of {name} cannot be read, so other clients' requests are not counted.")
    return left


def _poll(args: argparse.Namespace) -> Any:
    """Retries, because a replica may stop under one poll, and another at its address answer the next."""
    for _ in range(_POLL_RETRIES):
        try:
            return call_admin(args, "GET", "/api/endpoints")
        except Unreachable:
            time.sleep(_POLL_INTERVAL)
    return call_admin(args, "GET", "/api/endpoints")


def _unknowns(coverage: dict[str, Any]) -> Iterator[str]:
    if silent := coverage["silent"]:
        yield f"no answer from {silent} of the gateway's processes"
    if coverage["store_is_down"]:
        yield "the store is down, so other replicas may not know of the drain"


def _counts(endpoint: dict[str, Any]) -> dict[str, int]:
    ours = endpoint["in_flight"]
    peers = endpoint["peer_in_flight"]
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
