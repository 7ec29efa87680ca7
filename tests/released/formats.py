"""Surveys what the product reads the samples as: config files, lists of back ends and URLs."""

from dataclasses import asdict
from pathlib import Path

from pydantic import BaseModel, SecretStr

from llmproxy.app.plan import load_plan
from llmproxy.config.loading import ConfigSource
from llmproxy.config.store_url import parse_store_url
from llmproxy.discovery.file import FileDiscovery
from llmproxy.discovery.urls import parse_endpoint
from tests.released import samples


def survey(folder):
    return {
        "configs": {name: read_config(content, folder) for name, content in samples.CONFIGS.items()},
        "lists": {name: read_list(content, folder) for name, content in samples.LISTS.items()},
        "endpoint_urls": {text: read_endpoint_url(text) for text in samples.ENDPOINT_URLS},
        "store_urls": {text: read_store_url(text) for text in samples.STORE_URLS},
    }


def read_config(content, folder):
    path = folder / "llmproxy.yaml"
    path.write_bytes(content)
    return plain(load_plan(ConfigSource(path, environ=samples.ENVIRON)).config, folder)


def read_list(content, folder):
    path = folder / "backends"
    path.write_bytes(content)
    return [describe(spec) for spec in FileDiscovery(path).check()]


def read_endpoint_url(text):
    return describe(parse_endpoint(text))


def read_store_url(text):
    return plain(asdict(parse_store_url(text)))


def describe(spec):
    return {"name": spec.name, "url": spec.url, "labels": dict(spec.labels)}


def plain(value, folder=None):
    """Turns a config into JSON's types. Keys that were not set are left out, so new ones change nothing."""
    match value:
        case BaseModel():
            return {key: plain(item, folder) for key, item in value if key in value.model_fields_set}
        case dict():
            return {key: plain(item, folder) for key, item in value.items()}
        case frozenset():
            return sorted(value)
        case list() | tuple():
            return [plain(item, folder) for item in value]
        case SecretStr():
            return value.get_secret_value()
        case Path():
            return str(value.relative_to(folder))
    return value
