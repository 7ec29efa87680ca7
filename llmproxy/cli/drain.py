"""`llmproxy drain` stops new requests to one endpoint."""

import argparse

from llmproxy.cli.admin_client import add_admin_arguments, call_admin


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("endpoint", metavar="ENDPOINT", help="its name in `llmproxy status`, or its URL")
    parser.add_argument("--pool", default="", help="needed when several pools have such an endpoint")
    add_admin_arguments(parser)


def run(args: argparse.Namespace) -> int:
    endpoint = call_admin(args, "POST", "/api/drain", endpoint=args.endpoint, pool=args.pool)
    print(f"{endpoint['name']} is draining, with {endpoint['in_flight']} in flight.")
    return 0
