"""`llmproxy serve` runs the gateway."""

import argparse
import os

from llmproxy.cli.options import add_config_arguments, configured


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from llmproxy.app.process import serve

    with configured(args, os.environ) as source:
        serve(source)
    return 0
