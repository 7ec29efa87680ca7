"""`llmproxy key` adds, lists and revokes a running gateway's client keys, or makes one for the config."""

import argparse
import hashlib
import json
import re
import sys
from typing import Any

from llmproxy.cli.admin_client import add_admin_arguments, call_admin
from llmproxy.cli.tables import table
from llmproxy.errors import CommandError

_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")
# The flags of `key add`, by the names that a key's entry has for them.
_SETTINGS = {
    "expires": ("TIME", "such as 30d or 2030-03-01 (default: never)"),
    "models": ("MODEL,...", "the only models that it may use"),
    "max_concurrent": ("N", "requests at once"),
    "requests_per_minute": ("N", "a budget"),
    "tokens_per_minute": ("N", "a budget"),
    "tokens_per_day": ("N", "a budget"),
    "over_limit": ("ACTION", "reject or demote (default: reject)"),
    "weight": ("N", "its share of a busy fleet (default: 1)"),
    "max_criticality": ("LEVEL", "the highest that it may ask for"),
    "cache_group": ("GROUP", "keys of one group share cached prompts"),
}
_NOT_LIMITS = ("name", "created", "expires", "expired")
_DEFAULTS = {"weight": 1, "over_limit": "reject", "max_criticality": "critical"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s {add NAME | list | revoke NAME | NAME} [options]"
    parser.epilog = "add, list and revoke call a running gateway. A NAME alone prints the lines for a config."
    parser.add_argument("name", metavar="NAME", help="what logs, metrics and usage reports call the key")
    parser.add_argument("subject", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print the gateway's answer as JSON")
    add_admin_arguments(parser)
    settings = parser.add_argument_group("settings of `add`")
    for name, (metavar, summary) in _SETTINGS.items():
        settings.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=summary)


def run(args: argparse.Namespace) -> int:
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    if args.name == "add" and args.subject is not None:
        _add(args, settings)
    elif settings:
        raise CommandError("only `llmproxy key add NAME` takes a key's settings")
    elif args.name == "revoke" and args.subject is not None:
        _revoke(args)
    elif args.subject is not None or args.name in ("add", "revoke"):
        raise CommandError("write `key add NAME`, `key list`, `key revoke NAME` or `key NAME`")
    elif args.name == "list":
        _list(args)
    else:
        _print_for_config(args.name)
    return 0


def _add(args: argparse.Namespace, settings: dict[str, Any]) -> None:
    if "models" in settings:
        settings["models"] = [model.strip() for model in settings["models"].split(",")]
    made = call_admin(args, "POST", "/api/keys", {"name": args.subject, **settings})
    print("Give this key to the client. It works now, and is not shown again.", file=sys.stderr)
    print(json.dumps(made, indent=2) if args.json else made["key"])


def _revoke(args: argparse.Namespace) -> None:
    answer = call_admin(args, "DELETE", "/api/keys", name=args.subject)
    keys = "1 key" if answer["revoked"] == 1 else f"{answer['revoked']} keys"
    print(json.dumps(answer, indent=2) if args.json else f"Revoked {keys} named {answer['name']}.")


def _list(args: argparse.Namespace) -> None:
    answer = call_admin(args, "GET", "/api/keys")
    if args.json:
        print(json.dumps(answer, indent=2))
        return
    rows: list[tuple[object, ...]] = [(name, "config", None, None, None) for name in answer["in_config"]]
    for key in answer["issued"]:
        expires = f"{key['expires']} (expired)" if key["expired"] else key["expires"]
        rows.append((key["name"], "API", key["created"], expires, _limits(key)))
    print(table([("KEY", "FROM", "CREATED", "EXPIRES", "LIMITS"), *rows]) if rows else "No keys.")


def _limits(key: dict[str, Any]) -> str | None:
    limits = [
        f"{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in key.items()
        if name not in _NOT_LIMITS and value != _DEFAULTS.get(name)
    ]
    return " ".join(limits) or None


def _print_for_config(name: str) -> None:
    from llmproxy.protocol.keys import new_key

    if not name.strip() or not name.isprintable():
        raise CommandError("the name must be one line of printable text, such as team-a")
    key = new_key()
    print("# Give this key to the client. It is shown only now, and is not stored anywhere:")
    print(f"#   {key}")
    print("# Paste these lines into the config, under `keys:` in `auth:`.")
    print(f"    - name: {_as_yaml(name)}")
    print(f'      key_sha256: "{hashlib.sha256(key.encode()).hexdigest()}"')


def _as_yaml(name: str) -> str:
    if re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and name.lower() not in _YAML_WORDS:
        return name
    return json.dumps(name).replace("${", "$${")  # The config would take `${` for a variable.
