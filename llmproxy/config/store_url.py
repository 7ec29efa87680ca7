"""The URL of the shared store. No error quotes any part of it, since any part may be a misplaced password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from pydantic import SecretStr
from yarl import URL

from llmproxy.config.urls import parse_url

# A standard URL has one host, so a list of sentinels is cut out and yarl is given one URL for each.
_AROUND_HOSTS = re.compile(r"(rediss?(?:\+sentinel)?://(?:[^/?#]*@)?)([^/?#@]*)((?:/[^?#@]*)?(?:\?[^#]*)?)")
_HOST = re.compile(r"[\w.-]+|[0-9A-Fa-f:.]+")
_SERVER_PORT = 6379
_SENTINEL_PORT = 26379
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_FORMS = (
    "write redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] or redis+sentinel://HOST[:PORT],.../SERVICE[/DB], "
    "with rediss for TLS, and percent-encode any / ? # in a password"
)
CLUSTER_MODE = (
    "it is in cluster mode, which llmproxy does not support; point state.url at a single server "
    "(cluster-enabled no), or at Sentinel for failover"
)


@dataclass(frozen=True)
class StoreUrl:
    hosts: tuple[tuple[str, int], ...]  # This is the one server, or else its sentinels.
    tls: bool
    service: str  # The sentinels know the server by this name. It is empty without Sentinel.
    db: int
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    def __str__(self) -> str:
        hosts = ",".join(f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in self.hosts)
        return f"{hosts}/{self.service}" if self.service else hosts


def parse_store_url(text: str) -> StoreUrl:
    urls = _url_for_each_host(text.strip())
    url = urls[0]
    tls = url.scheme.startswith("rediss")
    sentinel = url.scheme.endswith("+sentinel")
    if len(urls) > 1 and not sentinel:
        raise ValueError(
            "several hosts can only be sentinels: redis+sentinel://HOST,HOST/SERVICE; "
            "cluster mode is not supported"
        )
    default_port = _SENTINEL_PORT if sentinel else _SERVER_PORT
    service, db = _service_and_db(url, sentinel)
    username, password = _login(url)
    allowed_options = (_TLS_OPTIONS if tls else ()) + (_SENTINEL_OPTIONS if sentinel else ())
    return StoreUrl(
        hosts=tuple((each.raw_host or "", each.explicit_port or default_port) for each in urls),
        tls=tls,
        service=service,
        db=db,
        username=username or None,
        password=password or None,
        options=_options(url, allowed_options),
    )


def check_store_url(url: SecretStr) -> SecretStr:
    parse_store_url(url.get_secret_value())
    return url


def _url_for_each_host(text: str) -> list[URL]:
    parts = _AROUND_HOSTS.fullmatch(text)
    if not parts:
        raise ValueError(_FORMS)
    before, hosts, after = parts.groups()
    unreadable = ValueError(f"the host or port cannot be read; {_FORMS}")
    urls = []
    for host in hosts.split(","):
        try:
            url = parse_url(before + host + after)
        except ValueError:
            raise unreadable from None
        if host.endswith(":") or url.explicit_port == 0 or not _HOST.fullmatch(url.raw_host or ""):
            raise unreadable
        urls.append(url)
    return urls


def _service_and_db(url: URL, sentinel: bool) -> tuple[str, int]:
    service = ""
    db = url.raw_path.removeprefix("/")
    if sentinel:
        service, _, db = db.partition("/")
        if not service:
            raise ValueError("name the service that the sentinels watch: redis+sentinel://HOST:PORT/SERVICE")
    if not re.fullmatch(r"[0-9]{0,9}", db):
        raise ValueError(f"the database must be a number; {_FORMS}")
    return unquote(service), int(db or 0)


def _login(url: URL) -> tuple[str, str]:
    username = unquote(url.raw_user or "")
    if url.raw_password is None:
        return "", username  # valkey-cli also takes a login with no colon for the password.
    return username, unquote(url.raw_password)


def _options(url: URL, allowed: tuple[str, ...]) -> dict[str, str]:
    # `url.query` would read the `+` in a password as a space.
    pairs = (pair.partition("=") for pair in url.raw_query_string.split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    if not all(name in allowed and value for name, value in options.items()):
        raise ValueError(
            f"an option is unknown or empty; rediss takes {', '.join(_TLS_OPTIONS)}, "
            f"and +sentinel takes {', '.join(_SENTINEL_OPTIONS)}"
        )
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        raise ValueError("ssl_keyfile needs ssl_certfile")
    return options
