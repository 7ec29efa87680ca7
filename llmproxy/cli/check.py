"""`llmproxy check` validates a config and prints what it resolves to. It contacts nothing."""

import argparse
import os
import sys

from llmproxy.cli.options import add_config_arguments, configured


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from llmproxy.app.summary import summarize

    with configured(args, os.environ) as source:
        summary = summarize(source)
    # A model's name may have letters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(summary.encode(encoding, "backslashreplace").decode(encoding))
    return 0
