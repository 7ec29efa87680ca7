"""Surveys the interface that needs no running proxy: commands, variables, config keys and plugins."""

import argparse
import io
import re
from contextlib import redirect_stdout, suppress
from pkgutil import resolve_name
from typing import get_args, get_origin

from pydantic import BaseModel

from llmproxy import plugins
from llmproxy.cli import main
from llmproxy.cli.options import add_config_arguments, config_source
from llmproxy.config.schema import Config
from llmproxy.registry import BUILT_IN, ENTRY_POINT_GROUP, parameters_of
from llmproxy.scheduling.presets import PRESETS
from tests.released.formats import plain

VARIABLES = {
    "LLMPROXY_ACCESS_LOG": "false",
    "LLMPROXY_ADMIN": "127.0.0.1:9001",
    "LLMPROXY_ADMIN_KEY": "admin-secret",
    "LLMPROXY_API_KEY": "first, second",
    "LLMPROXY_BACKEND": "gpu-2:8000 gpu-3:8000",
    "LLMPROXY_BACKENDS_FILE": "/etc/llmproxy/backends",
    "LLMPROXY_BACKEND_KEY": "backend-secret",
    "LLMPROXY_CONFIG": "{folder}/named.yaml",
    "LLMPROXY_DNS": "vllm.test:8000,_http._tcp.vllm.test",
    "LLMPROXY_HOLD": "false",
    "LLMPROXY_HOST": "::1",
    "LLMPROXY_LOG_FORMAT": "json",
    "LLMPROXY_LOG_LEVEL": "DEBUG",
    "LLMPROXY_PORT": "9000",
    "LLMPROXY_REUSE_PORT": "1",
    "LLMPROXY_SCHEDULER": "round-robin",
    "LLMPROXY_STATE": "redis://valkey",
    "LLMPROXY_WORKERS": "2",
}


def survey(folder):
    return {
        "commands": commands(),
        "variables": {name: effect_of(name, folder) for name in VARIABLES.keys() & variable_names()},
        "config_keys": dict(defaults_of(Config)),
        "presets": sorted(PRESETS),
        "plugin_types": plugin_types(),
        "plugin_names": sorted(plugins.__all__),
        "entry_point_group": ENTRY_POINT_GROUP,
    }


def help_of(*command):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main([*command, "--help"])
    return output.getvalue()


def commands():
    names = re.findall(r"^    ([a-z]+) ", help_of(), re.MULTILINE)
    return {"llmproxy": arguments_of(), **{f"llmproxy {name}": arguments_of(name) for name in names}}


def arguments_of(*command):
    arguments = {}
    for entry in re.findall(r"^  (\S.*?)(?:  |$)", help_of(*command), re.MULTILINE):
        for spelling in entry.split(", "):
            name, _, value = spelling.partition(" ")
            if not name.startswith("-"):
                arguments[name] = "positional"
            else:
                arguments[name] = "several values" if "..." in value else "one value" if value else "switch"
    return arguments


def config_parser():
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)
    return parser


def variable_names():
    return {f"LLMPROXY_{name.upper()}" for name in vars(config_parser().parse_args([]))}


def effect_of(variable, folder):
    """Gives the keys that are set when the variable is, beside one back end."""
    (folder / "named.yaml").write_text("sessions: {header: From-The-File}")
    environ = {"LLMPROXY_BACKEND": "gpu-1:8000", variable: VARIABLES[variable].format(folder=folder)}
    config = config_source(config_parser().parse_args([]), environ).load()
    return plain(config, folder)


def defaults_of(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        if sections:
            step = {dict: ".NAME.", tuple: "[].", list: "[]."}.get(get_origin(field.annotation), ".")
            yield from defaults_of(sections[0], prefix + name + step)
        elif field.is_required():
            yield prefix + name, "(required)"
        else:
            yield prefix + name, plain(field.get_default(call_default_factory=True))


def plugin_types():
    return {
        kind: {name: dict(defaults_of(parameters_of(resolve_name(path)))) for name, path in types.items()}
        for kind, types in BUILT_IN.items()
    }
