"""`llmproxy doctor` tries all that a config names, and says what to do about each fault."""

import argparse
import logging
import os
import sys
from collections import Counter

from llmproxy.cli.options import add_config_arguments, configured
from llmproxy.telemetry.printable import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import asyncio

    from llmproxy.app.doctor.checkup import examine
    from llmproxy.app.doctor.findings import Level
    from llmproxy.app.plan import load_plan
    from llmproxy.app.tuning import raise_file_limit

    with configured(args, os.environ) as source:
        plan = load_plan(source)
    raise_file_limit()
    logging.disable(logging.WARNING)  # The parts would log what the report is about to say.
    try:
        findings = asyncio.run(examine(plan))
    finally:
        logging.disable(logging.NOTSET)
    for level, subject, text in findings:
        _print(f"{level:<8} {subject}: {text}")
    counts = Counter(finding.level for finding in findings)
    print(f"\n{_count(counts[Level.FAULT], 'fault')}, {_count(counts[Level.WARNING], 'warning')}.")
    return 1 if counts[Level.FAULT] else 0


def _print(line: str) -> None:
    """A line quotes what servers sent, which may hold controls, or letters that the terminal lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
