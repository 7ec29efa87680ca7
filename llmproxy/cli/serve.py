"""`llmproxy serve` runs the gateway."""

import argparse
import os

from llmproxy.cli.options import add_config_arguments, configured, workers_asked_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from llmproxy.app.process import serve

    with configured(args, os.environ) as source:
        serve(source, workers_asked_for(args, os.environ))
    return 0
