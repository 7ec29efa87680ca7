"""Turns the bytes of a config file into plain data, with variables expanded."""

import re
from collections.abc import Hashable, Mapping
from itertools import count
from typing import Any

import yaml

from llmproxy.config.errors import ConfigError, KeyPath, Problem

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\})?")
_MAX_VALUES = 200_000  # YAML aliases can make a small file stand for a huge or an endless one
_TEXT_TAGS = ("int", "float", "bool", "timestamp", "value")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, and refuses a repeated key.

    YAML 1.1 would turn the key `0123` into 83, the zone `no` into False and the model `1.10` into 1.1.
    """

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.rpartition(":")[2] in _TEXT_TAGS:
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ConfigError(
                        f"line {key.start_mark.line + 1}: {key.value!r} is given twice; keep one"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_document(content: bytes, environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        document = _Expander(environ).expand(_load_yaml(content), ())
    except RecursionError:
        raise ConfigError("it is nested too deeply, or an alias refers to itself") from None
    if not isinstance(document, dict | None):
        raise ConfigError(
            "must be a mapping with keys such as `pools`; a list of URLs goes to --backends-file"
        )
    return document or {}


def _load_yaml(content: bytes) -> object:
    if content.lstrip().startswith(b"{"):
        content = content.replace(b"\t", b" ")  # JSON may be indented with tabs, which YAML forbids
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        # The parser's own message would quote the line, and with it any key on that line.
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        fix = 'indent with spaces, and quote values with special characters, such as "${VAR}"'
        raise ConfigError(f"{place}not valid YAML ({error.problem}); {fix}") from None
    except yaml.YAMLError:
        raise ConfigError("it has bytes that are not text; save it as UTF-8") from None


class _Expander:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._values = count()

    def expand(self, value: object, path: KeyPath) -> object:
        if next(self._values) > _MAX_VALUES:
            raise ConfigError(f"it stands for more than {_MAX_VALUES} values; use fewer aliases")
        if isinstance(value, dict):
            return {
                key: self.expand(_blank(key, path) if item is None else item, (*path, str(key)))
                for key, item in value.items()
                if item is not None or _blank(key, path) is not None
            }
        if isinstance(value, list):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._substitute(match, path), value)
        return value

    def _substitute(self, match: re.Match[str], path: KeyPath) -> str:
        name, default = match[1], match[2]
        if match[0] == "$${":
            return "${"
        if name is None:
            text = "`${` starts no variable; write ${NAME} or ${NAME:-default}, or $${ for a literal"
        elif default is not None:
            return self._environ.get(name) or default
        elif name in self._environ:
            return self._environ[name]
        else:
            text = f"the variable {name} is not set; set it, or write ${{{name}:-default}}"
        raise ConfigError([Problem(path, text)])


def _blank(key: object, path: KeyPath) -> object:
    """What a key with no value stands for. None leaves it out, so that its default applies."""
    if path in (("models",), ("pools",)):
        return {}
    # A secret or a restriction that was left blank must be an error, not an open door.
    return "" if key in ("key", "api_key", "keys") or (key == "models" and path) else None
