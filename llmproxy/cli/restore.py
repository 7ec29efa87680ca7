"""`llmproxy restore` ends the drain of an endpoint."""

import argparse

from llmproxy.cli.admin_client import call_admin
from llmproxy.cli.drain import add_endpoint_arguments as add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    endpoint = call_admin(args, "POST", "/api/restore", endpoint=args.endpoint, pool=args.pool)
    print(f"{endpoint['name']} is {endpoint['state']}.")
    return 0
