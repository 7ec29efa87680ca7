"""The config's JSON Schema for editors, with the parameters of the built-in plugins."""

from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel

from llmproxy.config.schema import Config
from llmproxy.config.values import PLUGIN_KIND
from llmproxy.registry import BUILT_IN, parameters_of
from llmproxy.scheduling.presets import PRESETS

Schema = dict[str, Any]

# The keys under these keywords are names from the config, which must not be taken for keywords.
_NAMED_SCHEMAS = ("properties", "$defs")
# The values of these keywords are data, not schemas.
_DATA = ("default", "enum", "required")


def config_schema() -> Schema:
    definitions: Schema = {}
    schema = _schema_of(Config, definitions)
    for kind in BUILT_IN:
        definitions[kind] = _any_plugin(kind, definitions)
    pool = definitions["PoolConfig"]["properties"]
    pool["discovery"]["items"] = _ref("discovery")
    pool["extractors"]["items"] = _ref("extractor")
    pool["pre_schedule"] = _notes(pool["pre_schedule"]) | _ref("pre_schedule")
    stages = {f"{kind}s": {"type": "array", "items": _ref(kind)} for kind in ("filter", "scorer")}
    custom = {"type": "object", "properties": stages, "additionalProperties": False}
    for keys in (pool, definitions["Split"]["properties"]):
        keys["scheduler"] = _notes(keys["scheduler"]) | {"anyOf": [{"enum": list(PRESETS)}, custom]}
    definitions["variable"] = {"type": "string", "pattern": r"\$\{.+\}"}
    finished = _for_editors({**schema, "$defs": definitions})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "llmproxy", **finished}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _notes(schema: Schema) -> Schema:
    """Gives what editors show about a key, which must stay at the top of its schema."""
    return {name: schema[name] for name in ("default", "description") if schema.get(name) is not None}


def _schema_of(model: type[BaseModel], definitions: Schema) -> Schema:
    """Moves the model's own definitions into `definitions`, because references point at the top level."""
    schema = model.model_json_schema()
    definitions.update(schema.pop("$defs", {}))
    return schema


def _any_plugin(kind: str, definitions: Schema) -> Schema:
    """A type that is not built in is allowed with any parameters, as it may come from another package."""
    name = {"type": "string", "examples": list(BUILT_IN[kind])}
    cases = []
    for type_name, path in BUILT_IN[kind].items():
        schema = _schema_of(parameters_of(resolve_name(path)), definitions)
        schema["properties"]["type"] = {"const": type_name}
        if kind == "scorer":
            schema["properties"]["weight"] = {"type": "number", "default": 1}
        cases.append({"if": {"properties": {"type": {"const": type_name}}}, "then": schema})
    return {
        "anyOf": [
            name,
            {"type": "object", "properties": {"type": name}, "required": ["type"], "allOf": cases},
        ]
    }


def _for_editors(node: Any) -> Any:
    """Rewrites pydantic's schema to describe the file as it is written, before values are converted."""
    if isinstance(node, list):
        return [_for_editors(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema: Schema = {}
    for key, value in node.items():
        if key in _NAMED_SCHEMAS:
            schema[key] = {name: _for_editors(inner) for name, inner in value.items()}
        elif key == PLUGIN_KIND:
            schema.update(_ref(value))
        elif key == "additionalProperties" and value == {"type": "string"}:
            schema[key] = {"type": ["string", "number", "boolean"]}  # `rack: 7` is read as text
        elif key == "title" or (key == "default" and isinstance(value, dict)):
            continue  # A title only repeats the key, and a section's default repeats those of its keys.
        else:
            schema[key] = value if key in _DATA else _for_editors(value)
    # Any value may be written as `${VARIABLE}`, which these types would otherwise reject.
    if "enum" in schema or schema.get("type") in ("integer", "number", "boolean"):
        notes = _notes(schema)
        rules = {key: value for key, value in schema.items() if key not in notes}
        return notes | {"anyOf": [rules, _ref("variable")]}
    return schema
