"""`llmproxy check`. It contacts nothing."""

import argparse
import os

from llmproxy.cli.options import add_config_arguments, config_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from llmproxy.app.summary import summarize

    print(summarize(config_source(args, os.environ)))
    return 0
