"""Parses a file of endpoints: a YAML or JSON list, or one URL a line."""

import re
from collections.abc import Iterable, Iterator, Sequence

import yaml
from pydantic import ValidationError

from llmproxy.config import reader
from llmproxy.discovery.entries import Entry, add_once
from llmproxy.protocol.endpoint_spec import EndpointSpec

_IPV6 = r"\[[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%\w+)?\]"
_COMMENT = re.compile(r"(?:^|\s)#.*")
# These lines are skipped: a comment as people write one in JSON, and the fence of a pasted Markdown block.
_DECORATION = re.compile(r"\s*(?://(?:\s|$|https?:)|```)")
_OPENS_YAML = re.compile(rf"(?!{_IPV6})[-\[{{%]|\S+:(?:\s|$)")
# YAML would take the bracket of `- [::1]:8000` for the start of a list.
_UNQUOTED_IPV6 = re.compile(rf"^( *(?:- +|(?:- +)?url: +))({_IPV6}\S*)", re.MULTILINE)
_SHAPE = "write a list with one `- URL` or `- {url: URL, name: NAME, labels: {...}}` for each endpoint"


class ListingError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def parse_listing(content: bytes) -> Sequence[EndpointSpec]:
    """Gives every endpoint, or raises ListingError: half of a file is never used."""
    specs: dict[str, EndpointSpec] = {}
    for line_number, entry in _entries(_lines(content)):
        try:
            add_once(specs, Entry.model_validate(entry).spec())
        except ValidationError as error:
            raise ListingError(line_number, _explain(error)) from None
        except ValueError as error:
            raise ListingError(line_number, str(error)) from None
    return tuple(specs.values())


def _lines(content: bytes) -> list[str]:
    # Files that were joined with `cat` have a byte order mark at each joint.
    text = reader.decode(content).replace("\ufeff", "")
    lines = re.split(r"\r\n|\r|\n", text)
    for number, line in enumerate(lines, 1):
        used = _COMMENT.sub("", line)
        if reader.NOT_TEXT in used or "\0" in used:
            raise ListingError(number, "this is not UTF-8 or UTF-16 text; save the file as UTF-8")
    return ["" if _DECORATION.match(line) else line for line in lines]


def _entries(lines: list[str]) -> Iterable[tuple[int, object]]:
    """Gives each entry with the number of its line. The first line with content decides the format."""
    stripped = (_COMMENT.sub("", line).strip() for line in lines)
    filled = {number: line for number, line in enumerate(stripped, 1) if line}
    first_line = next(iter(filled.values()), "")
    if _OPENS_YAML.match(first_line):
        return _yaml_entries("\n".join(lines))
    return [(number, line.strip("\"'")) for number, line in filled.items()]


def _yaml_entries(text: str) -> Iterator[tuple[int, object]]:
    # JSON may be indented with tabs, which YAML forbids.
    text = _UNQUOTED_IPV6.sub(r'\1"\2"', text.expandtabs(2))
    try:
        # Of a repeated label the last one counts. Only an entry's own keys must be unique.
        root = reader.compose(text, unique_keys=False)
        if root is None:
            return
        if not isinstance(root, yaml.SequenceNode):
            raise ListingError(reader.line_of(root), f"the file is not a list; {_SHAPE}")
        for node in root.value:
            if isinstance(node, yaml.MappingNode):
                reader.refuse_repeated_keys(node)
            yield reader.line_of(node), reader.construct(node)
    except reader.YamlSyntaxError as error:
        raise ListingError(error.line, f"not valid YAML or JSON ({error.problem}); {_SHAPE}") from None
    except reader.RepeatedKeyError as error:
        # The usual cause is a forgotten dash, which joins two entries.
        raise ListingError(error.line, f"{error.problem}; begin each endpoint with a dash") from None
    except reader.YamlError as error:
        raise ListingError(error.line, error.problem) from None
    except RecursionError:
        raise ListingError(1, f"lists are nested too deeply; {_SHAPE}") from None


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
