"""The flags that `serve` and `check` share, and the `LLMPROXY_*` variable of each."""

import argparse
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from llmproxy.app.workers.count import worker_count
from llmproxy.config.errors import ConfigError
from llmproxy.config.loading import ConfigSource, Overrides
from llmproxy.scheduling.presets import PRESETS

_LISTS = ("backend", "dns", "api_key")
# What Kubernetes gives the pods of a namespace that has a Service named llmproxy.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag has a variable: --api-key is LLMPROXY_API_KEY. Flags win, then variables, then the file."
    )
    add = parser.add_argument
    add("--config", metavar="FILE", help="YAML config, reloaded when it changes")
    add("--backend", action="extend", nargs="+", metavar="URL", help="a back end; repeatable")
    add("--backends-file", metavar="FILE", help="a watched list of back ends")
    add("--dns", action="append", metavar="NAME:PORT", help="every address of this name is a back end")
    add("--backend-key", metavar="KEY", help="the API key that the back ends require")
    add("--api-key", action="append", metavar="KEY", help="a key that clients must send; repeatable")
    add("--host", help="address to listen on (default: 127.0.0.1)")
    add("--port", help="port to listen on (default: 8080)")
    add("--workers", metavar="N", help="processes that serve the port, or auto for one per CPU (default: 1)")
    add("--reuse-port", action=argparse.BooleanOptionalAction, help="share the port with other replicas")
    add("--admin", metavar="HOST:PORT", help="serve the dashboard and the admin API here")
    add("--admin-key", metavar="KEY", help="the admin listener's key; required off loopback")
    add("--data-dir", metavar="DIR", help="keep usage and keys here, or `none` (default: your state folder)")
    add("--record", metavar="FILE", help="record the lengths and times of requests here, but no text")
    add("--state", metavar="URL", help="share state with other replicas through Valkey or Redis")
    add("--scheduler", metavar="PRESET", help=f"{', '.join(PRESETS)} (default: balanced)")
    add(
        "--hold",
        action=argparse.BooleanOptionalAction,
        help="keep requests waiting here while the fleet is overloaded (default: on under balanced)",
    )
    add("--log-level", metavar="LEVEL", help="debug, info, warning or error (default: info)")
    add("--log-format", metavar="FORMAT", help="text or json (default: text)")
    add("--access-log", action=argparse.BooleanOptionalAction, help="one line per request (default: on)")


@contextmanager
def configured(args: argparse.Namespace, environ: Mapping[str, str]) -> Iterator[ConfigSource]:
    """An error in a value that a flag or a variable gave names that, and not the file."""
    source = config_source(args, environ)
    workers_asked_for(args, environ)  # `check` refuses what `serve` would.
    try:
        yield source
    except ConfigError as error:
        error.flags = source.overrides.places()
        raise


def setting(args: argparse.Namespace, environ: Mapping[str, str], name: str) -> Any:
    """Gives the flag's value, or else its variable's, or else None."""
    if (flag := getattr(args, name)) is not None:
        return flag
    text = environ.get(f"LLMPROXY_{name.upper()}")
    if text is None or _SERVICE_LINK.match(text):
        return None
    if not text.strip() and not name.endswith("_key"):
        return None  # an empty key goes on, to be reported: it must not turn into no key at all
    return re.split(r"[,\s]+", text.strip(", \t\r\n")) if name in _LISTS else text


def workers_asked_for(args: argparse.Namespace, environ: Mapping[str, str]) -> int:
    text = setting(args, environ, "workers")
    return 1 if text is None else worker_count(text)


def config_source(args: argparse.Namespace, environ: Mapping[str, str]) -> ConfigSource:
    values = {field.name: setting(args, environ, field.name) for field in fields(Overrides)}
    given = {name: value for name, value in values.items() if value is not None}
    path = setting(args, environ, "config")
    return ConfigSource(None if path is None else Path(path), Overrides(**given), dict(environ))
