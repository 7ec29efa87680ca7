"""Combines the file, `LLMPROXY_*` variables and flags into one Config. Later ones win."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmproxy.config.document import parse_document
from llmproxy.config.errors import ConfigError, KeyPath, Problem, validate
from llmproxy.config.schema import Config
from llmproxy.config.values import Address, Context, parse_address

DEFAULT_POOL = "default"
_MAX_FILE = 4 * 2**20
_PLAIN_KEYS = MappingProxyType(
    {
        "admin": ("admin", "listen"),
        "admin_key": ("admin", "key"),
        "state": ("state", "url"),
        "log_level": ("log", "level"),
        "log_format": ("log", "format"),
        "access_log": ("log", "access"),
    }
)


@dataclass(frozen=True)
class Overrides:
    """The flags of `serve`, by their own names."""

    backend: Sequence[str] = ()
    backends_file: str | None = None
    dns: Sequence[str] = ()
    backend_key: str | None = field(default=None, repr=False)
    api_key: Sequence[str] = field(default=(), repr=False)
    host: str | None = None
    port: str | None = None
    reuse_port: str | bool | None = None
    admin: str | None = None
    admin_key: str | None = field(default=None, repr=False)
    data_dir: str | None = None
    record: str | None = None
    state: str | None = field(default=None, repr=False)
    scheduler: str | None = None
    hold: str | bool | None = None
    log_level: str | None = None
    log_format: str | None = None
    access_log: str | bool | None = None

    def places(self) -> dict[KeyPath, str]:
        """The config keys that these set, each with what to call it in an error."""
        pool = ("pools", DEFAULT_POOL)
        keys: dict[str, KeyPath] = {
            **_PLAIN_KEYS,
            "host": ("listen", "host"),
            "port": ("listen", "port"),
            "api_key": ("auth",),
            "backend_key": (*pool, "api_key"),
            "reuse_port": ("reuse_port",),
            "data_dir": ("data_dir",),
            "record": ("record", "path"),
            "scheduler": (*pool, "scheduler"),
            "hold": (*pool, "hold", "enabled"),
        }
        sources = ["backend"] * bool(self.backend) + ["backends_file"] * bool(self.backends_file)
        places = {
            (*pool, "discovery", index): _flag(name)
            for index, name in enumerate(sources + ["dns"] * len(self.dns))
        }
        return places | {
            key: _flag(name) for name, key in keys.items() if getattr(self, name) not in (None, ())
        }


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')} (LLMPROXY_{name.upper()})"


@dataclass(frozen=True)
class ConfigSource:
    path: Path | None = None
    overrides: Overrides = field(default_factory=Overrides)
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        # Not resolved: a ConfigMap's file is a link into a folder that every update replaces.
        return self.path.absolute().parent if self.path else Path.cwd()

    def read(self) -> bytes:
        if self.path is None:
            return b""
        try:
            with self.path.open("rb") as file:
                content = file.read(_MAX_FILE + 1)
        except OSError as error:
            raise ConfigError(f"cannot be read: {error.strerror}; check the path") from None
        if len(content) > _MAX_FILE:
            raise ConfigError("is larger than 4 MiB; list endpoints in a file of their own")
        return content

    def load(self) -> Config:
        document = parse_document(self.read(), self.environ)
        _override_listener(document, self.overrides)
        _override_pools(document, self.overrides)
        _override_keys(document, self.overrides)
        config = validate(Config, document, Context(self.folder))
        if not config.pools:
            raise ConfigError("there are no back ends; pass --backend URL, or add `pools` to a --config file")
        return config


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    if document.get(name) is None:
        document[name] = {}
    section = document[name]
    if not isinstance(section, dict):
        raise ConfigError([Problem((name,), "must be a mapping, such as {key: value}")])
    return section


def _flag_path(path: str) -> str:
    """A flag's path is relative to the working directory, and not to the config file."""
    return path if path.startswith("~") else str(Path(path).absolute())


def _override_keys(document: dict[str, Any], flags: Overrides) -> None:
    for name, (section, key) in _PLAIN_KEYS.items():
        if (value := getattr(flags, name)) is not None:
            _section(document, section)[key] = str(value).lower() if section == "log" else value
    if flags.data_dir:
        document["data_dir"] = "none" if flags.data_dir == "none" else _flag_path(flags.data_dir)
    if flags.record:
        _section(document, "record")["path"] = _flag_path(flags.record)
    if flags.api_key:
        keys = [{"name": f"key-{number}", "key": key} for number, key in enumerate(flags.api_key, 1)]
        _section(document, "auth")["keys"] = keys


def _override_listener(document: dict[str, Any], flags: Overrides) -> None:
    if flags.reuse_port is not None:
        document["reuse_port"] = flags.reuse_port
    if flags.host is None and flags.port is None:
        return
    try:
        listen: Address = parse_address(document.get("listen") or Config.model_fields["listen"].default)
    except ValueError:
        return  # the schema reports it
    for name, text, fix in (
        ("port", f":{flags.port or 0}", "a port; write a number from 0 to 65535"),
        (
            "host",
            f"[{(flags.host or 'unset').strip('[]')}]:0",
            "a host; write a name or an address, with no port",
        ),
    ):
        if given := getattr(flags, name):
            try:
                listen = listen._replace(**{name: getattr(parse_address(text), name)})
            except ValueError:
                raise ConfigError([Problem(("listen", name), f"{given!r} is not {fix}")]) from None
    document["listen"] = listen


def _override_pools(document: dict[str, Any], flags: Overrides) -> None:
    pools = _section(document, "pools")
    sources: list[dict[str, Any]] = []
    if flags.backend:
        sources.append({"type": "static", "endpoints": list(flags.backend)})
    if flags.backends_file:
        sources.append({"type": "file", "path": str(Path(flags.backends_file).absolute())})
    for target in flags.dns:
        name, colon, port = target.rpartition(":")
        if not colon and not target.startswith("_"):
            place = ("pools", DEFAULT_POOL, "discovery", len(sources))
            raise ConfigError([Problem(place, f"add the port, as in {target}:8000")])
        query = {"name": name, "port": port} if colon else {"name": target, "record": "SRV"}
        sources.append({"type": "dns", **query})
    if sources:
        _section(pools, DEFAULT_POOL)["discovery"] = sources
    if flags.backend_key is not None and pools:
        if DEFAULT_POOL not in pools:
            raise ConfigError("--backend-key is for the pool `default`; give other pools an `api_key`")
        _section(pools, DEFAULT_POOL)["api_key"] = flags.backend_key
    if flags.scheduler:
        for name in [DEFAULT_POOL] if sources else pools:
            _section(pools, name)["scheduler"] = flags.scheduler
    if flags.hold is not None:
        for name in pools:
            _section(_section(pools, name), "hold")["enabled"] = flags.hold
