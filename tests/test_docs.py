"""The docs, the examples and the JSON Schema agree with the code."""

import asyncio
import json
import re
import sys
import uuid
from pathlib import Path
from typing import Annotated, get_args, get_origin

import pytest
import trustme
import yaml
from pydantic import BaseModel, TypeAdapter

from llmproxy import plugins
from llmproxy.app.json_schema import config_schema
from llmproxy.app.plan import load_plan
from llmproxy.cli import COMMANDS, main
from llmproxy.cli.reference import generated_files
from llmproxy.config.loading import ConfigSource
from llmproxy.config.schema import Config
from llmproxy.protocol.routes import find_route
from tests.support.fleet import make_pool, make_request, spec

ROOT = Path(__file__).parents[1]
README, REFERENCE, PLUGINS = ROOT / "README.md", ROOT / "docs/reference.md", ROOT / "docs/plugins.md"
PAGES = (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def rows(text):
    """The cells of the table rows that begin with code."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def code(cell):
    return re.findall(r"`([^`]+)`", cell)


def sections(page):
    parts = (part.partition("\n") for part in page.read_text("utf-8").split("\n## "))
    return {title: text for title, _, text in parts}


ANY_POOL = "pools: {default: {discovery: [{type: api}]}}\nadmin: {listen: 8081}\n"
CONFIGS = {path.name: path.read_text("utf-8") for path in sorted(ROOT.glob("config/examples/*.yaml"))} | {
    f"{page.name}-{number}": block if re.search(r"^pools:", block, re.MULTILINE) else block + ANY_POOL
    for page in PAGES
    for number, block in enumerate(blocks(page, "yaml"), 1)
    # Other tests read the chart's values, and the recipes' blocks that change a running config.
    if page.name not in ("helm.md", "recipes.md") or re.search(r"^pools:", block, re.MULTILINE)
}


@pytest.fixture
def thrifty(tmp_path, monkeypatch):
    (tmp_path / "thrifty.py").write_text(blocks(PLUGINS, "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("thrifty", None)


@pytest.mark.parametrize("text", CONFIGS.values(), ids=CONFIGS)
def test_every_example_config_loads(text, tmp_path, thrifty):
    (path := tmp_path / "llmproxy.yaml").write_text(text, "utf-8")
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    issued.private_key_pem.write_to_path(tmp_path / "server.key")
    names = re.findall(r"\$\{(\w+)\}", text)
    environ = {name: f"http://{name.lower()}:8000" if "URL" in name else name for name in names}
    assert load_plan(ConfigSource(path, environ=environ)).pools


async def test_the_example_plugin_routes_to_the_cheap_endpoint(thrifty, backend, proxy):
    config = yaml.safe_load(blocks(PLUGINS, "yaml")[0])
    for entry in config["pools"]["default"]["discovery"][0]["endpoints"]:
        entry["url"] = (await backend()).url
    gateway = await proxy(**config)
    assert {await gateway.served_by() for _ in range(10)} == {"spot"}


def test_the_public_surface_is_the_documented_one():
    page, pool = sections(PLUGINS), make_pool(None)
    surface = {code(row[0])[0]: code(row[1]) for row in rows(page["The public surface"])}
    assert {*surface, *(code(row[0])[0] for row in rows(page["Contracts"]))} == set(plugins.__all__)
    samples = [make_request(pool), pool.endpoints[0], pool, spec("A"), plugins.Refused(429, "code", "text")]
    by_name = vars(plugins) | {type(sample).__name__: sample for sample in samples}
    for name, members in surface.items():
        assert [each for each in members if not hasattr(by_name[name], each.partition("(")[0])] == []


def test_the_manual_stays_short():
    words = sum(len(page.read_text("utf-8").split()) for page in (README, *ROOT.glob("docs/*.md")))
    assert words < 30_000, "cut what only restates the code, or is said twice"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", README.read_text("utf-8")))
    assert {page.relative_to(ROOT).as_posix() for page in PAGES} - linked == {"README.md"}


@pytest.mark.parametrize("path", ["docs/reference.md", "config/llmproxy.schema.json"])
def test_a_generated_file_is_current(path):
    is_current = (ROOT / path).read_text("utf-8") == generated_files()[path]
    assert is_current, f"{path} is out of date; run `make reference`"


def fields_of(model, prefix=""):
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        if inner := [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]:
            step = {dict: ".NAME.", tuple: "[]."}.get(get_origin(field.annotation), ".")
            yield from fields_of(inner[0], prefix + name + step)
        else:
            yield prefix + name, field


def documented_defaults():
    for title, text in sections(REFERENCE).items():
        if title.startswith(("Top-level", "Under")):
            for key, default in re.findall(r"^- `(.+?)`(?: \((.+?)\))?: ", text, re.MULTILINE):
                yield ".".join([*code(title), key]), default


def test_every_key_is_documented_with_a_default_that_a_file_could_give():
    documented = dict(documented_defaults())
    for key, field in fields_of(Config):
        assert field.description, f"{key} needs a docstring below its field"
        # A pool's `timeouts` and `resume` are documented once, at the top level.
        default = documented[re.sub(r"pools\.NAME\.(?=timeouts|resume)", "", key)]
        if field.is_required() or field.default in (None, "", (), frozenset()):
            assert default == ("required" if field.is_required() else ""), key
        else:
            kind = TypeAdapter(Annotated[field.annotation, *field.metadata, None])
            assert kind.validate_python(yaml.safe_load(default.strip("`"))) == field.default, key


def test_every_flag_of_every_command_is_documented(capsys):
    documented = set(re.findall(r"--[\w-]+", REFERENCE.read_text("utf-8")))
    for command, *_ in COMMANDS:
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)) <= documented


def test_editors_are_given_each_keys_description():
    definitions = config_schema()["$defs"]
    for section in ("PoolConfig", "Split", "ClientKey"):
        keys = definitions[section]["properties"]
        bare = {name for name, schema in keys.items() if "description" not in schema}
        assert bare <= {"saturation", "monitor", "ejection", "hold", "split"}


def test_the_json_schema_has_the_plugins_parameters_and_no_loose_reference():
    schema = config_schema()
    cases = [case["then"]["properties"] for case in schema["$defs"]["filter"]["anyOf"][1]["allOf"]]
    filters = {case["type"]["const"]: case for case in cases}
    assert filters["low-queue"]["threshold"]["default"] == 128
    assert filters["branch"]["then"]["items"] == {"$ref": "#/$defs/filter"}
    assert set(re.findall(r'"#/\$defs/([^"]+)"', json.dumps(schema))) == set(schema["$defs"])


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_every_documented_inference_route_exists():
    routes = sections(ROOT / "docs/api.md")["Routes"].partition("| Models")[0]
    paths = [path.replace("{id}", "resp_1") for path in code(routes) if not path.endswith("/")]
    assert paths
    assert [path for path in paths if not find_route(path)] == []


async def test_the_readmes_program_gets_a_reply_in_its_session(backend, proxy, capsys):
    server = await backend()
    program = blocks(README, "python")[0].replace("http://127.0.0.1:8080", (await proxy(server)).url)
    await asyncio.to_thread(exec, program, names := {})
    names["client"].close()
    assert capsys.readouterr().out.strip()
    assert uuid.UUID(server.requests[-1].headers["session-id"])
