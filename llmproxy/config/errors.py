"""Config errors as people read them: the file, the key and the fix. No value of a key is ever shown."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from llmproxy.config.values import Context

KeyPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)


class Problem(NamedTuple):
    path: KeyPath
    text: str


class ConfigError(ValueError):
    def __init__(self, problems: str | Sequence[Problem]) -> None:
        super().__init__()
        self.problems = [Problem((), problems)] if isinstance(problems, str) else list(problems)
        self.source = ""
        # An error in a key that a flag or a variable set names that flag, and not the file.
        self.flags: Mapping[KeyPath, str] = {}

    def __str__(self) -> str:
        lines = []
        for path, text in self.problems:
            parts = (*self._location(path), text)
            lines.append(": ".join(part for part in parts if part))
        return "\n".join(lines)

    def _location(self, path: KeyPath) -> tuple[str, ...]:
        for key, flag in self.flags.items():
            if path[: len(key)] == key:
                return (flag,)
        return self.source, dotted(path)


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


@contextmanager
def under(*path: str | int) -> Iterator[None]:
    """Prefixes this key path to every ConfigError that is raised inside the block."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError([Problem(path + inner, text) for inner, text in error.problems]) from None


def suggest(word: object, choices: Iterable[str]) -> str:
    known = list(choices)
    if close := difflib.get_close_matches(str(word).lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(known)}" if known else "remove it"


def validate(model: type[Model], value: object, context: Context) -> Model:
    try:
        return model.model_validate(value, context=context)
    except ValidationError as error:
        details = error.errors(include_url=False)
        raise ConfigError([problem for detail in details for problem in _problems(detail, model)]) from None


def _problems(detail: ErrorDetails, model: type[BaseModel]) -> list[Problem]:
    """Rewrites one of pydantic's errors as advice that says what to write."""
    path = detail["loc"]
    kind = detail["type"]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return [Problem(path + inner, text) for inner, text in cause.problems]
    if cause is not None:
        text = str(cause)
    elif kind == "extra_forbidden" and (joined := re.match(r"(\w+)[:=\s]", str(path[-1]))):
        # YAML has read `key:value` as one key. The value may be a secret, so it is cut from the path.
        path = (*path[:-1], joined[1])
        text = f"write `{joined[1]}: VALUE`, with a colon and a plain space"
    elif kind == "extra_forbidden":
        text = f"unknown key; {suggest(path[-1], _sibling_keys(path, model))}"
    elif kind == "missing":
        text = "this key is required; add it"
    elif kind in ("model_type", "dict_type", "dataclass_type"):
        text = "must be a mapping, such as {key: value}"
    elif kind in ("tuple_type", "list_type", "frozen_set_type"):
        text = "must be a list, such as [first, second]"
    elif kind == "too_short":
        text = "is empty; add an entry"
    else:
        text = detail["msg"].replace("Input should", "must", 1)
    return [Problem(path, text)]


def _sibling_keys(path: KeyPath, model: type[BaseModel]) -> Iterable[str]:
    parts = iter(path[:-1])
    for part in parts:
        if field := model.model_fields.get(str(part)):
            model = _section_in(field.annotation) or model
            if get_origin(field.annotation) is dict:
                next(parts, None)  # The next part is a name that the user chose, not a key.
    return model.model_fields


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)
