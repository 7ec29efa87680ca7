"""The flags that `serve` and `check` share, and the `LLMPROXY_*` variable of each."""

import argparse
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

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
    add("--reuse-port", action=argparse.BooleanOptionalAction, help="share the port with other replicas")
    add("--admin", metavar="HOST:PORT", help="serve the dashboard and the admin API here")
    add("--admin-key", metavar="KEY", help="the admin listener's key; required off loopback")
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
    try:
        yield source
    except ConfigError as error:
        error.flags = source.overrides.places()
        raise


def config_source(args: argparse.Namespace, environ: Mapping[str, str]) -> ConfigSource:
    def setting(name: str) -> Any:
        if (flag := getattr(args, name)) is not None:
            return flag
        text = environ.get(f"LLMPROXY_{name.upper()}")
        if text is None or _SERVICE_LINK.match(text):
            return None
        if not text.strip() and not name.endswith("_key"):
            return None  # an empty key goes on, to be reported: it must not turn into no key at all
        return re.split(r"[,\s]+", text.strip(", \t\r\n")) if name in _LISTS else text

    given = {field.name: value for field in fields(Overrides) if (value := setting(field.name)) is not None}
    path = setting("config")
    return ConfigSource(None if path is None else Path(path), Overrides(**given), dict(environ))
