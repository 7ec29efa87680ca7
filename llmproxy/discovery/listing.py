"""Parses a file of endpoints: a YAML or JSON list, or one URL a line."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

import yaml
from pydantic import ValidationError

from llmproxy.discovery.entries import Entry, add_once
from llmproxy.fleet.spec import EndpointSpec

_IPV6 = r"\[[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%\w+)?\]"
_COMMENT = re.compile(r"(?:^|\s)#.*")
# A comment as people write one in JSON, and the fence of a pasted Markdown block.
_DECORATION = re.compile(r"\s*(?://(?:\s|$|https?:)|```)")
_OPENS_YAML = re.compile(rf"(?!{_IPV6})[-\[{{%]|\S+:(?:\s|$)")
# YAML would take the bracket of `- [::1]:8000` for the start of a list.
_UNQUOTED_IPV6 = re.compile(rf"^( *(?:- +|(?:- +)?url: +))({_IPV6}\S*)", re.MULTILINE)
_SHAPE = "write a list with one `- URL` or `- {url: URL, name: NAME, labels: {...}}` for each endpoint"


class ListingError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class _TextLoader(yaml.SafeLoader):
    """Keeps scalars as they were written, so that a zone `no` or a rack `010` keeps its name."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    # Any other tag, such as `!!int`, is an error that has a line number.
    yaml_constructors: ClassVar = {
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    }


def parse_listing(content: bytes) -> Sequence[EndpointSpec]:
    """Gives every endpoint, or raises ListingError: half of a file is never used."""
    lines = ["" if _DECORATION.match(line) else line for line in _decode(content)]
    stripped = (_COMMENT.sub("", line).strip() for line in lines)
    filled = [(number, line) for number, line in enumerate(stripped, 1) if line]
    is_yaml = filled and _OPENS_YAML.match(filled[0][1])
    entries = _yaml_entries("\n".join(lines)) if is_yaml else ((n, line.strip("\"'")) for n, line in filled)
    specs: dict[str, EndpointSpec] = {}
    for number, entry in entries:
        try:
            add_once(specs, Entry.model_validate(entry).spec())
        except ValidationError as error:
            raise ListingError(number, _explain(error)) from None
        except ValueError as error:
            raise ListingError(number, str(error)) from None
    return tuple(specs.values())


def _decode(content: bytes) -> list[str]:
    # Windows PowerShell's `>` writes UTF-16. Without a byte order mark, its zero bytes give it away.
    if content.startswith(codecs.BOM_UTF16_LE) or (content[1:2] == b"\0" and content[:1] != b"\0"):
        encoding = "utf-16-le"
    elif content.startswith((codecs.BOM_UTF16_BE, b"\0")):
        encoding = "utf-16-be"
    else:
        encoding = "utf-8"
    # Bytes of another encoding do no harm in a comment. Anywhere else they are refused below.
    text = content.decode(encoding, "replace").replace("\ufeff", "").replace("\xa0", " ")
    lines = re.split(r"\r\n|\r|\n", text)
    for number, line in enumerate(lines, 1):
        if re.search("[\ufffd\0]", _COMMENT.sub("", line)):
            raise ListingError(number, "this is not UTF-8 or UTF-16 text; save the file as UTF-8")
    return lines


def _yaml_entries(text: str) -> Iterator[tuple[int, object]]:
    # JSON may be indented with tabs, which YAML forbids.
    text = _UNQUOTED_IPV6.sub(r'\1"\2"', text.expandtabs(2))
    try:
        loader = _TextLoader(text)
        root = loader.get_single_node()
        if root is None or root.tag.endswith(":null"):
            return
        if not isinstance(root, yaml.SequenceNode):
            raise ListingError(root.start_mark.line + 1, f"the file is not a list; {_SHAPE}")
        for node in root.value:
            _refuse_repeated_keys(node)
            yield node.start_mark.line + 1, loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ListingError(line, f"not valid YAML or JSON ({error.problem}); {_SHAPE}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ListingError(line, "there is a control character; remove it") from None
    except ListingError:
        raise
    except (ValueError, OverflowError):
        raise ListingError(loader.line + 1, "an escape names no character; remove the backslash") from None
    except RecursionError:
        raise ListingError(1, f"lists are nested too deeply; {_SHAPE}") from None


def _refuse_repeated_keys(node: yaml.Node) -> None:
    """A forgotten dash joins two entries, and YAML would silently keep the second."""
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            problem = f"{key.value!r} is given twice; begin each endpoint with a dash"
            raise ListingError(key.start_mark.line + 1, problem)
        seen.add(key.value)


def _explain(error: ValidationError) -> str:
    # A misspelt key also makes `url` missing, and the misspelling is the better hint.
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"unknown key {key!r}; an endpoint has url, name and labels"
    if first["type"] == "missing":
        return "the endpoint has no url; add one, such as `url: http://gpu-1:8000`"
    message = first["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message
