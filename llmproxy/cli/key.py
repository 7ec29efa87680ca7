"""`llmproxy key` makes a client key, and prints it with the lines that admit it."""

import argparse
import hashlib
import json
import re
import secrets

from llmproxy.errors import CommandError

_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="what logs, metrics and usage reports call the key")


def run(args: argparse.Namespace) -> int:
    if not args.name.strip() or not args.name.isprintable():
        raise CommandError("the name must be one line of printable text, such as team-a")
    key = f"sk-{secrets.token_hex(24)}"
    print("# Give this key to the client. It is shown only now, and is not stored anywhere:")
    print(f"#   {key}")
    print("# Paste these lines into the config, under `keys:` in `auth:`.")
    print(f"    - name: {_as_yaml(args.name)}")
    print(f'      key_sha256: "{hashlib.sha256(key.encode()).hexdigest()}"')
    return 0


def _as_yaml(name: str) -> str:
    if re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and name.lower() not in _YAML_WORDS:
        return name
    return json.dumps(name).replace("${", "$${")  # The config would take `${` for a variable.
