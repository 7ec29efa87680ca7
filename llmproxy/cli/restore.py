"""`llmproxy restore`."""

import argparse

from llmproxy.cli.admin_client import ask
from llmproxy.cli.drain import add_arguments

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    endpoint = ask(args, "POST", "/api/restore", endpoint=args.endpoint, pool=args.pool)
    print(f"{endpoint['name']} is {endpoint['state']}.")
    return 0
