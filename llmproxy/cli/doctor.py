"""`llmproxy doctor` tries all that a config names, and says what to do about each fault.

If a gateway runs at the config's admin address, the report ends with its verdict.
"""

import argparse
import logging
import os
import sys
from collections import Counter

from llmproxy.app.doctor.findings import Finding, Level
from llmproxy.cli.admin_client import Unreachable, call_admin
from llmproxy.cli.options import add_config_arguments, configured
from llmproxy.cli.verdict import problem_line, summary_rows
from llmproxy.errors import CommandError
from llmproxy.telemetry.printable import printable

_GATEWAY = "running gateway"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import asyncio

    from llmproxy.app.doctor.checkup import examine
    from llmproxy.app.plan import load_plan
    from llmproxy.app.tuning import raise_file_limit

    with configured(args, os.environ) as source:
        flags = source.overrides
        if flags.admin and not (source.path or flags.backend or flags.backends_file or flags.dns):
            return _report(_ask_gateway(flags.admin, flags.admin_key))
        plan = load_plan(source)
    raise_file_limit()
    logging.disable(logging.WARNING)  # The parts would log what the report is about to say.
    try:
        findings = asyncio.run(examine(plan))
    finally:
        logging.disable(logging.NOTSET)
    admin = plan.config.admin
    if admin.listen and admin.listen.port:
        try:
            findings += _ask_gateway(str(admin.listen), admin.key.get_secret_value() if admin.key else None)
        except Unreachable:
            text = f"None answers at {admin.listen}, so there is no verdict on its traffic."
            findings.append(Finding(Level.OK, _GATEWAY, text))
        except CommandError as error:
            findings.append(Finding(Level.WARNING, _GATEWAY, f"Its verdict is not known: {error}."))
    return _report(findings)


def _ask_gateway(address: str, key: str | None) -> list[Finding]:
    """None of these is a fault, since the config that is being checked may be the one that cures them."""
    verdict = call_admin(argparse.Namespace(admin=address, admin_key=key), "GET", "/api/endpoints")["verdict"]
    summary = " ".join(f"{name}: {text.rstrip('.')}." for name, text in summary_rows(verdict))
    return [
        Finding(Level.OK if verdict["label"] == "Healthy" else Level.WARNING, _GATEWAY, summary),
        *(
            Finding(Level.OK if each["severity"] == "note" else Level.WARNING, _GATEWAY, problem_line(each))
            for each in verdict["problems"]
        ),
    ]


def _report(findings: list[Finding]) -> int:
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
