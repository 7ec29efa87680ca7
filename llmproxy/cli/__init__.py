"""The `llmproxy` command. Each subcommand imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from llmproxy import __version__
from llmproxy.cli import (
    batch,
    check,
    demo,
    doctor,
    drain,
    explain,
    key,
    plan,
    replay,
    restore,
    serve,
    status,
    usage,
)
from llmproxy.config.errors import ConfigError
from llmproxy.errors import CommandError
from llmproxy.sim import command as sim

COMMANDS = (
    ("serve", serve, "run the gateway"),
    ("check", check, "validate a config and print what it resolves to"),
    ("doctor", doctor, "try all that a config names, and say what is wrong"),
    ("status", status, "show a running gateway's pools and endpoints"),
    ("usage", usage, "show the requests and tokens of each key and model"),
    ("key", key, "add, list or revoke client keys, or make one for the config"),
    ("explain", explain, "show why a recent request went where it did"),
    ("drain", drain, "give an endpoint no new requests, and let its running ones finish"),
    ("restore", restore, "give a drained endpoint requests again"),
    ("batch", batch, "run a file of requests as a batch job, and write its results"),
    ("replay", replay, "send a recording to any OpenAI-compatible address, and measure the replies"),
    ("plan", plan, "say how many servers the traffic of a recording needs"),
    ("sim", sim, "run one simulated vLLM server"),
    ("demo", demo, "run a simulated fleet behind the gateway, with some traffic"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Ends as quietly as other programs do when its reader, such as `head`, has had enough."""
    try:
        try:
            return _run(argv)
        finally:
            if sys.stdout:  # It is None if the command was started without one.
                sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output and standard error again at exit, and would report that failure.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(nowhere, descriptor)
        return 128 + signal.SIGPIPE


def _version() -> str:
    is_compiled = find_spec("llmproxy._compiled__mypyc") is not None
    return f"llmproxy {__version__} ({'compiled' if is_compiled else 'not compiled'})"


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="llmproxy", description="A cache- and load-aware gateway for vLLM.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in COMMANDS:
        # Flags cannot be abbreviated, because a later flag could make an abbreviation ambiguous.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except ConfigError as error:
        print("\n".join(f"llmproxy: {line}" for line in str(error).splitlines()), file=sys.stderr)
        return 2
    except CommandError as error:
        print(f"llmproxy: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
