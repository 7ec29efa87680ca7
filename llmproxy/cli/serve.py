"""`llmproxy serve`."""

import argparse
import os

from llmproxy.cli.options import add_config_arguments, config_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from llmproxy.app.process import serve

    serve(config_source(args, os.environ))
    return 0
