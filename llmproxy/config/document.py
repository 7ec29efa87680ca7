"""Turns the bytes of a config file into plain data, with variables expanded."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from llmproxy.config import reader
from llmproxy.config.errors import ConfigError, KeyPath, Problem

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?")
# YAML aliases can make a small file stand for a huge or an endless one.
_MAX_VALUES = 200_000


def parse_document(content: bytes, environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        document = _Expander(environ).expand(_load(reader.decode(content)), ())
    except RecursionError:
        raise ConfigError("it is nested too deeply, or an alias refers to itself") from None
    if not isinstance(document, dict | None):
        raise ConfigError(
            "must be a mapping with keys such as `pools`; a list of URLs goes to --backends-file"
        )
    return document or {}


def _load(text: str) -> object:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids.
    try:
        root = reader.compose(text, unique_keys=True)
        return reader.construct(root) if root else None
    except reader.YamlSyntaxError as error:
        place = f"line {error.line}, column {error.column}"
        fix = 'indent with spaces, begin comments with #, and quote values such as "${VAR}"'
        raise ConfigError(f"{place}: not valid YAML ({error.problem}); {fix}") from None
    except reader.RepeatedKeyError as error:
        raise ConfigError(f"{error}; keep one") from None
    except reader.YamlError as error:
        raise ConfigError(str(error)) from None


def _require_text(text: str, path: KeyPath) -> str:
    if reader.NOT_TEXT in text:
        raise ConfigError([Problem(path, "this has bytes that are not text; save the file as UTF-8")])
    return text


class _Expander:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._values = count()

    def expand(self, value: object, path: KeyPath) -> object:
        if next(self._values) > _MAX_VALUES:
            raise ConfigError(f"it stands for more than {_MAX_VALUES} values; use fewer aliases")
        if isinstance(value, dict):
            return self._expand_mapping(value, path)
        if isinstance(value, list):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._substitute(match, path), _require_text(value, path))
        return value

    def _expand_mapping(self, mapping: dict[object, object], path: KeyPath) -> dict[str, object]:
        expanded = {}
        for key, value in mapping.items():
            name = _require_text(str(key), path)
            expanded[name] = self.expand(_blank_value(name, path) if value is None else value, (*path, name))
        return expanded

    def _substitute(self, match: re.Match[str], path: KeyPath) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            text = "`${` starts no variable; write ${NAME} or ${NAME:-text}, not nested, or $${ for a literal"
        elif default is not None:
            return self._environ.get(name) or default
        elif name in self._environ:
            return self._environ[name]
        else:
            text = f"the variable {name} is not set; set it, or write ${{{name}:-default}}"
        raise ConfigError([Problem(path, text)])


def _blank_value(key: str, path: KeyPath) -> object:
    """Gives what a key with no value stands for. None means that the key's default applies."""
    if path in (("models",), ("pools",), ("groups",)):
        return {}
    # A secret or a restriction that was left blank must be an error, not an open door.
    return "" if key in ("key", "api_key", "keys") or (key == "models" and path) else None
