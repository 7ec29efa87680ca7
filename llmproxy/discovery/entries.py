"""The values that sources share: an endpoint as it is written in a list, labels, a port and a scheme."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetJsonSchemaHandler, field_validator, model_validator

from llmproxy.config.values import Section
from llmproxy.discovery.urls import parse_endpoint
from llmproxy.protocol.endpoint_spec import EndpointSpec


def _label_text(value: object) -> object:
    # YAML reads `spot: true` and `rack: 7` as other types, and `zone:` as null.
    if isinstance(value, bool | int | float):
        return str(value).lower()
    return "" if value is None else value


Labels = Mapping[str, Annotated[str, BeforeValidator(_label_text)]]
Port = Annotated[int, Field(ge=1, le=65535)]
Scheme = Literal["http", "https"]


class Entry(Section):
    """A URL, or a mapping that gives it a name and labels."""

    url: str
    name: str | None = None
    labels: Labels | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: object) -> object:
        if isinstance(value, str):
            # The URL is checked here too, so that an error does not point at a `url` key that nobody wrote.
            parse_endpoint(value)
            return {"url": value}
        if not isinstance(value, Mapping | Entry):
            raise ValueError("write a URL such as http://gpu-1:8000, or a mapping of url, name and labels")
        return value

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parse_endpoint(url)
        return url

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        if name and not (name.isascii() and name.isprintable() and len(name) <= 253):
            raise ValueError("a name is sent in HTTP headers; use at most 253 printable ASCII characters")
        return name and name.strip()

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(schema)]}

    def spec(self) -> EndpointSpec:
        spec = parse_endpoint(self.url)
        return replace(spec, name=self.name or spec.name, labels=dict(self.labels or {}))


def add_once(specs: dict[str, EndpointSpec], spec: EndpointSpec) -> None:
    """Adds by name. An exact repeat is harmless; two meanings for one name are an error."""
    if specs.setdefault(spec.name, spec) != spec:
        raise ValueError(
            f"two different endpoints are named {spec.name!r}; remove one or give it another name"
        )
