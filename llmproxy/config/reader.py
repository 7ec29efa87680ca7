"""Reads the files that people write, the config and the list of back ends: bytes to text, and text to data.

No error quotes a line of the file, because any line may hold a key.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

# This character stands for bytes that were not text. They are harmless in a comment, so the callers
# refuse them only where they would be used.
NOT_TEXT = "\ufffd"

# YAML takes an unquoted key that starts with `*` or `!` for an alias or a tag, and its errors repeat those.
_NAMED_TEXT = re.compile(r"""\b(alias|tag|handle) ['"].*""")
_TAGS_KEPT_AS_TEXT = ("int", "float", "bool", "timestamp", "value")


class YamlError(ValueError):
    """The text is not one YAML document. Lines and columns count from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line
        self.problem = problem


class YamlSyntaxError(YamlError):
    """The problem is in the parser's words, so the caller adds a fix that suits its kind of file."""

    def __init__(self, line: int, column: int, problem: str) -> None:
        super().__init__(line, problem)
        self.column = column


class RepeatedKeyError(YamlError):
    """YAML would silently keep the second value. The caller adds the fix."""


def decode(content: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, which YAML tells apart by the same rule as JSON."""
    text = content.decode(json.detect_encoding(content), "replace")
    # Text that was copied from a web page is indented with no-break spaces.
    return text.lstrip("\ufeff").replace("\xa0", " ")


def compose(text: str, *, unique_keys: bool) -> yaml.Node | None:
    """Gives the document as a tree whose nodes know their lines, or None if it is empty."""
    try:
        loader = _Loader(text, unique_keys)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise YamlError(line, "there is a control character; remove it, and save the file as UTF-8") from None
    try:
        nodes = list(loader.documents())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except RepeatedKeyError:
        raise
    except (ValueError, OverflowError):
        problem = "an escape names no character; write backslashes in single quotes"
        raise YamlError(loader.line + 1, problem) from None
    documents = [node for node in nodes if not node.tag.endswith(":null")]
    if len(documents) > 1:
        problem = "the file has several YAML documents; remove the `---` between them"
        raise YamlError(line_of(documents[1]), problem)
    return documents[0] if documents else None


def construct(node: yaml.Node) -> object:
    """Turns a node into dicts, lists, text and None."""
    try:
        return _Loader("").construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """Call this before `construct`, which adds the keys that `<<` merges in. Those may be overridden."""
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                raise RepeatedKeyError(line_of(key), f"{key.value!r} is given twice")
            seen.add(key.value)


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for the schema to read.

    YAML 1.1 would turn the key `0123` into 83, the zone `no` into False and the model `1.10` into 1.1.
    """

    def __init__(self, text: str, unique_keys: bool = False) -> None:
        super().__init__(text)
        self._unique_keys = unique_keys

    def documents(self) -> Iterator[yaml.Node]:
        while self.check_node() and (node := self.get_node()):
            yield node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        if self._unique_keys:
            refuse_repeated_keys(node)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.rpartition(":")[2] in _TAGS_KEPT_AS_TEXT:
            return self.construct_scalar(node)
        return super().construct_object(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        # JSON escapes an emoji as a surrogate pair, whose halves YAML would leave apart.
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _syntax_error(error: yaml.MarkedYAMLError) -> YamlSyntaxError:
    problem = _NAMED_TEXT.sub(r"\1", error.problem or "")
    if mark := error.problem_mark:
        return YamlSyntaxError(mark.line + 1, mark.column + 1, problem)
    return YamlSyntaxError(1, 1, problem)
