"""Generates the reference of config keys and flags, and the JSON Schema. `make reference` runs it."""

import json
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import get_args, get_origin

from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo

from llmproxy.app.json_schema import config_schema
from llmproxy.cli import COMMANDS
from llmproxy.config.schema import ClientKey, Config, Group, ModelConfig, PoolConfig
from llmproxy.config.values import Address, parse_duration, parse_size
from llmproxy.registry import BUILT_IN, parameters_of

_INTRODUCTION = """# Reference

This page lists every config key, with its default in brackets, and every flag. It is generated from the
code by `make reference`. [Configuration](configuration.md) says how to write the values."""

_PLUGINS_INTRODUCTION = """## Plugin parameters

[Discovery](discovery.md), [Scale from zero](scale-from-zero.md) and [Routing](routing.md) explain these.
Every scorer also takes a `weight`."""

_HEADINGS: dict[type[BaseModel], str] = {
    Config: "Top-level keys",
    ClientKey: "Under `auth.keys[]`",
    PoolConfig: "Under `pools.NAME`",
    ModelConfig: "Under `models.NAME`",
    Group: "Under `groups.NAME`",
}
_UNITS: dict[object, dict[str, float]] = {
    parse_duration: {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001},
    parse_size: {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10},
}


def generated_files() -> dict[str, str]:
    """Gives the text of each generated file, by its path in the repository."""
    parts = [_INTRODUCTION]
    for model, heading in _HEADINGS.items():
        keys = (f"- {_with_default(name, field)}: {_one_line(field)}" for name, field in keys_of(model))
        parts += [f"## {heading}", "\n".join(keys)]
    parts += [_PLUGINS_INTRODUCTION, "\n".join(_plugins()), "## Commands", *_commands()]
    return {
        "docs/reference.md": "\n\n".join(parts) + "\n",
        "config/llmproxy.schema.json": json.dumps(config_schema(), indent=1, sort_keys=True) + "\n",
    }


def keys_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Gives each key by its path. A section with a description of its own stands for all of its keys."""
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if field.description or not sections:
            yield prefix + name, field
        elif sections[0] not in _HEADINGS:
            step = "[]." if get_origin(field.annotation) is tuple else "."
            yield from keys_of(sections[0], prefix + name + step)


def _one_line(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())


def _with_default(name: str, field: FieldInfo) -> str:
    if field.is_required():
        return f"`{name}` (required)"
    if field.default in (None, "", (), frozenset()) or isinstance(field.default, BaseModel):
        return f"`{name}`"
    return f"`{name}` (`{_as_written(field)}`)"


def _as_written(field: FieldInfo) -> str:
    """Spells a default as a config file would, in the largest unit that divides it."""
    value = field.default
    for rule in field.metadata:
        for unit, size in _UNITS.get(rule.func, {}).items() if isinstance(rule, BeforeValidator) else ():
            if value >= size and (value / size).is_integer():
                return f"{value / size:g}{unit}"
    return str(value) if isinstance(value, str | Address) else json.dumps(value)


def _plugins() -> Iterator[str]:
    for kind, types in BUILT_IN.items():
        for name, path in types.items():
            if fields := parameters_of(resolve_name(path)).model_fields:
                parameters = ", ".join(_with_default(*each) for each in fields.items())
                yield f"- **{name}** {kind.replace('_', '-')}: {parameters}"


def _commands() -> Iterator[str]:
    """Explains a flag that several commands share only under the first of them."""
    first_use: dict[str, str] = {}
    for name, module, summary in COMMANDS:
        module.add_arguments(parser := ArgumentParser(add_help=False))
        own, shared = [], {}
        for action in (each for each in parser._actions if each.help != SUPPRESS):
            line = f"- `{_spelling(action)}`: {(action.help or '') % vars(action)}".removesuffix(": ")
            if first_use.setdefault(line, name) == name or not action.option_strings:
                own.append(f"{line}. Variable: `LLMPROXY_{action.dest.upper()}`" if name == "serve" else line)
            else:
                shared[f"`{action.option_strings[0]}`"] = first_use[line]
        text = f"{summary[0].upper()}{summary[1:]}."
        if not own and len(set(shared.values())) == 1:
            text += f" It takes the flags of `{shared.popitem()[1]}`."
        elif shared:
            text += f" It also takes {', '.join(shared)}."
        yield from filter(None, (f"### `llmproxy {name}`", text, "\n".join(own)))


def _spelling(action: Action) -> str:
    value = action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
    return f"{', '.join(action.option_strings)} {'' if action.nargs == 0 else value}".strip()


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).write_text(text, "utf-8")
