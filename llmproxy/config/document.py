"""Turns the bytes of a config file into plain data, with variables expanded."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

import yaml

from llmproxy.config.errors import ConfigError, KeyPath, Problem

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-((?:(?!\$\{)[^}])*))?\})?")
_MAX_VALUES = 200_000  # YAML aliases can make a small file stand for a huge or an endless one
# An unquoted key that starts with `*` or `!` is an alias or a tag to YAML, whose errors repeat it.
_NAMED_TEXT = re.compile(r"""\b(alias|tag|handle) ['"].*""")
_TEXT_TAGS = ("int", "float", "bool", "timestamp", "value")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read, and refuses a repeated key.

    YAML 1.1 would turn the key `0123` into 83, the zone `no` into False and the model `1.10` into 1.1.
    """

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.rpartition(":")[2] in _TEXT_TAGS:
            return node.value
        return super().construct_object(node, deep)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Here no `<<` has been merged in yet, so every key is one that was written in this place.
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ConfigError(
                        f"line {key.start_mark.line + 1}: {key.value!r} is given twice; keep one"
                    )
                seen.add(key.value)
        return node


def parse_document(content: bytes, environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        document = _Expander(environ).expand(_load_yaml(_decode(content)), ())
    except RecursionError:
        raise ConfigError("it is nested too deeply, or an alias refers to itself") from None
    if not isinstance(document, dict | None):
        raise ConfigError(
            "must be a mapping with keys such as `pools`; a list of URLs goes to --backends-file"
        )
    return document or {}


def _decode(content: bytes) -> str:
    # Bytes of another encoding do no harm in a comment. In a key or a value they are refused later.
    text = content.decode(json.detect_encoding(content), "replace").lstrip("\ufeff")
    return text.replace("\xa0", " ")  # text that was copied from a web page has no-break spaces


def _load_yaml(text: str) -> object:
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    try:
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        # The parser's own message would quote the line, and with it any key on that line.
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = _NAMED_TEXT.sub(r"\1", error.problem or "")
        fix = 'indent with spaces, begin comments with #, and quote values such as "${VAR}"'
        raise ConfigError(f"{place}not valid YAML ({problem}); {fix}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"line {line}: there is a control character; save the file as UTF-8 text") from None
    except ConfigError:
        raise
    except (ValueError, OverflowError):
        raise ConfigError("an escape names no character; write backslashes in single quotes") from None
    if len(documents) > 1:
        raise ConfigError("it has several YAML documents; remove the `---` between them")
    return documents[0] if documents else None


def _checked(text: str, path: KeyPath) -> str:
    # YAML leaves the two halves of JSON's `\ud83d\ude00` apart.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if "\ufffd" in text:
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
            return {
                (name := _checked(str(key), path)): self.expand(
                    _blank(key, path) if item is None else item, (*path, name)
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda match: self._substitute(match, path), _checked(value, path))
        return value

    def _substitute(self, match: re.Match[str], path: KeyPath) -> str:
        name, default = match[1], match[2]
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


def _blank(key: object, path: KeyPath) -> object:
    """What a key with no value stands for. With None its default applies."""
    if path in (("models",), ("pools",), ("groups",)):
        return {}
    # A secret or a restriction that was left blank must be an error, not an open door.
    return "" if key in ("key", "api_key", "keys") or (key == "models" and path) else None
