"""The URL of the shared store. No error quotes any part of it, since any part may be a misplaced password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from pydantic import SecretStr

_URL = re.compile(
    r"redis(?P<tls>s)?(?P<sentinel>\+sentinel)?://(?:(?P<login>[^/?#]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?:/(?P<path>[^?#@]*))?(?:\?(?P<query>[^#]*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_FORMS = (
    "write redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] or redis+sentinel://HOST[:PORT],.../SERVICE[/DB], "
    "with rediss for TLS, and percent-encode any / ? # in a password"
)


@dataclass(frozen=True)
class StoreUrl:
    hosts: tuple[tuple[str, int], ...]  # the server, or the sentinels
    tls: bool
    service: str  # the name under which the sentinels know the server; empty without Sentinel
    db: int
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        hosts = ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.hosts)
        return f"{hosts}/{self.service}" if self.service else hosts


def parse_store_url(text: str) -> StoreUrl:
    url = _URL.fullmatch(text.strip())
    if not url:
        raise ValueError(_FORMS)
    tls, sentinel, db, service = bool(url["tls"]), bool(url["sentinel"]), url["path"] or "", ""
    hosts = tuple(_host(host, 26379 if sentinel else 6379) for host in url["hosts"].split(","))
    if sentinel:
        service, _, db = db.partition("/")
        if not service:
            raise ValueError("name the service that the sentinels watch: redis+sentinel://HOST:PORT/SERVICE")
    elif len(hosts) > 1:
        raise ValueError("several hosts can only be sentinels: redis+sentinel://HOST,HOST/SERVICE")
    if not re.fullmatch(r"[0-9]{0,9}", db):
        raise ValueError(f"the database must be a number; {_FORMS}")
    username, colon, password = (url["login"] or "").partition(":")
    if not colon:
        username, password = "", username  # as valkey-cli reads it
    options = _options(url["query"] or "", _TLS_OPTIONS * tls + _SENTINEL_OPTIONS * sentinel)
    return StoreUrl(
        hosts,
        tls,
        unquote(service),
        int(db or 0),
        unquote(username) or None,
        unquote(password) or None,
        options,
    )


def _host(text: str, default_port: int) -> tuple[str, int]:
    host = _HOST.fullmatch(text)
    if not host or not 0 < (port := int(host["port"] or default_port)) < 2**16:
        raise ValueError(f"the host or port cannot be read; {_FORMS}")
    return host["ipv6"] or host["name"], port


def _options(query: str, allowed: tuple[str, ...]) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    if not all(name in allowed and value for name, value in options.items()):
        raise ValueError(
            f"an option is unknown or empty; rediss takes {', '.join(_TLS_OPTIONS)}, "
            f"and +sentinel takes {', '.join(_SENTINEL_OPTIONS)}"
        )
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise ValueError("ssl_keyfile needs ssl_certfile")
    return options


def check_store_url(url: SecretStr) -> SecretStr:
    parse_store_url(url.get_secret_value())
    return url
