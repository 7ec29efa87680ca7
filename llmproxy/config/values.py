"""The kinds of value that config keys and plugin parameters share."""

import ipaddress
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

# In a JSON Schema, this keyword stands for any plugin of the kind that it names.
PLUGIN_KIND = "x-plugin"
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"\s*((?:\d{1,18}(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)\s*")

_HOST = re.compile(r"[\w.-]*|\[[\w.-]+\]|\[[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*(?:%[\w.-]+)?\]")


class Section(BaseModel):
    """A mapping in the config. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_keys(cls, value: object) -> object:
        # A blank key gets its default. An unknown one stays and is reported, because YAML reads the
        # mistake `{idle:5s}` as one key with no value.
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None or key not in cls.model_fields}


class PluginBuilder(Protocol):
    def __call__(self, kind: str, spec: object) -> Any: ...


@dataclass(frozen=True)
class Context:
    """Carries what validators need from outside the value."""

    folder: Path
    build_plugin: PluginBuilder | None = None


def _parse_quantity(value: object, units: dict[str, Any], example: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return value
    match = _QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    if not match or match[2] not in units:
        raise ValueError(f"{value!r} is not {example}")
    return float(float(match[1]) * units[match[2]])


def parse_duration(value: object) -> float:
    return _parse_quantity(value, _SECONDS, "a duration; write 500ms, 5s, 60m, 2h or plain seconds")


def parse_size(value: object) -> int:
    return int(_parse_quantity(value, _BYTES, "a size; write 512KiB, 64MiB, 1GB or plain bytes"))


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def parse_address(value: object) -> Address:
    """Reads HOST:PORT. A bare port means loopback, and `:PORT` every IPv4 interface."""
    if isinstance(value, Address):
        return value
    text = str(value).strip().removeprefix("http://").rstrip("/")
    host, colon, port = text.rpartition(":")
    if not (re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 65536 and _HOST.fullmatch(host)):
        raise ValueError(
            f"{value!r} is not an address; write HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080"
        )
    default_host = "0.0.0.0" if colon else "127.0.0.1"
    return Address(host.strip("[]") or default_host, int(port))


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    folder = info.context.folder if isinstance(info.context, Context) else Path.cwd()
    if not str(path).isprintable():
        raise ValueError("the path has a control character; write backslashes in single quotes")
    try:
        return folder / path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is no user's home folder; write the full path") from None


def _check_key(secret: SecretStr) -> SecretStr:
    # A key read from a file or a Kubernetes Secret often ends in a newline.
    text = secret.get_secret_value().strip()
    if not text:
        raise ValueError("the key is empty; give it a value or remove it")
    if not (text.isascii() and text.isprintable()):
        raise ValueError("the key has characters that no HTTP header can carry; use printable ASCII")
    return SecretStr(text)


@dataclass(frozen=True)
class _NestedPlugin:
    kind: str

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(self._build)

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> dict[str, str]:
        return {PLUGIN_KIND: self.kind}

    def _build(self, spec: object, info: ValidationInfo) -> Any:
        assert isinstance(info.context, Context) and info.context.build_plugin
        return info.context.build_plugin(self.kind, spec)


def nested_plugin(kind: str) -> object:
    """Marks a plugin's parameter as another plugin: `Annotated[Filter, nested_plugin("filter")]`."""
    return _NestedPlugin(kind)


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Duration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
DurationOrZero = Annotated[float, Field(ge=0), BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
Size = Annotated[int, Field(gt=0), BeforeValidator(parse_size), _NUMBER_OR_TEXT]
Count = Annotated[int, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Listen = Annotated[Address, PlainValidator(parse_address), PlainSerializer(str), _NUMBER_OR_TEXT]
# A path is relative to the config file's folder, so that a config works from any working directory.
ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
Key = Annotated[SecretStr, AfterValidator(_check_key)]
