"""`llmproxy check`, and the config errors that it shares with `serve`."""

import os
import subprocess
import sys

import pytest

from llmproxy.cli import main

SECRET = "sk-hunter2"
POOL = "pools:\n  p:\n    discovery: [{type: static, endpoints: [gpu-1:8000]}]\n"
SCORER, FILTER = POOL + "    scheduler: {scorers: [%s]}", POOL + "    scheduler: {filters: [%s]}"


@pytest.fixture
def error(capsys, config_file):
    def run(*flags):
        assert main(["check", *flags]) == 2
        out, err = capsys.readouterr()
        assert not out and "hunter2" not in err
        return err

    return run


def test_it_prints_what_it_resolved_and_no_secret(config_file, tmp_path, capsys):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/list").write_text("gpu-2:8000/v1\n")
    (tmp_path / "etc/llmproxy.yaml").write_text(f"""
        admin: {{listen: ":8081", key: {SECRET}}}
        state: {{url: "redis://:{SECRET}@store"}}
        auth: {{keys: [{{name: team-a, key: {SECRET}}}]}}
        pools:
          {{p: {{api_key: {SECRET}, discovery: [{{type: file, path: list}}], timeouts: {{idle: 500ms}}}}}}
        models: {{chat: {{targets: [{{name: v1, weight: 3}}, {{name: v2, weight: 1}}]}}}}
    """)
    assert main(["check", "--config", "etc/llmproxy.yaml"]) == 0
    out = capsys.readouterr().out
    for fact in (
        "team-a",
        "0.0.0.0:8081",
        "at http://gpu-2:8000\n",
        "balanced",
        "idle 0.5s",
        "v1 75%, v2 25%",
    ):
        assert fact in out
    assert SECRET not in out


IN_THE_FILE = [
    (POOL + "timeout: {}", "timeout", "did you mean 'timeouts'?"),
    (POOL + "timeout:", "timeout", "did you mean 'timeouts'?"),
    (POOL + "timeouts: {idle:5s}", "timeouts.idle", "write `idle: VALUE`"),
    (POOL + f"admin: {{key:{SECRET}}}", "admin.key", "write `key: VALUE`"),
    (POOL + f"    apikey: {SECRET}", "pools.p.apikey", "did you mean 'api_key'?"),
    (POOL.replace(" p:", " monitor:") + "    schedule: x", "pools.monitor.schedule", "mean 'scheduler'?"),
    (POOL + "    api_key:", "pools.p.api_key", "the key is empty"),
    (POOL + "    api_key: ${NOT_SET:-}", "pools.p.api_key", "the key is empty"),
    (POOL + "    api_key: ${NOT_SET}", "pools.p.api_key", "set it"),
    (POOL + f"    api_key: {SECRET}é", "pools.p.api_key", "use printable ASCII"),
    (POOL + f"    api_key: [{SECRET}]", "pools.p.api_key", "must be"),
    (POOL + f"    api_key: *{SECRET}", "line 4, column 14", "quote values"),
    (POOL + f"    api_key: !{SECRET}", "line 4, column 14", "quote values"),
    (POOL + f"    api_key: {SECRET}: x", "line 4, column 24", "quote values"),
    (POOL + "    max_in_flight: 0", "pools.p.max_in_flight", "greater than 0"),
    (POOL + "    timeouts: {idle: soon}", "pools.p.timeouts.idle", "write 500ms"),
    (POOL + "    ca: ~no-such-user/ca.pem", "pools.p.ca", "write the full path"),
    (POOL + '    ca: "a\\0b"', "pools.p.ca", "control character"),
    (POOL + "    ca: missing.pem", "pools.p.ca", "PEM certificates"),
    (POOL + "    scheduler: round_robin", "pools.p.scheduler", "did you mean 'round-robin'?"),
    (POOL + "auth:\n  keys:", "auth.keys", "must be a list"),
    (POOL + f"auth: {{keys: [{SECRET}]}}", "auth.keys[0]", "must be a mapping"),
    (POOL + f"auth: {{keys: [{{key: {SECRET}}}]}}", "auth.keys[0].name", "add it"),
    (POOL + "auth: {keys: [{name: a, key: b, models: }]}", "auth.keys[0].models", "must be a list"),
    (POOL + "admin: {listen: 0.0.0.0:8081}", "admin", "set admin.key"),
    (POOL + f"state: {{url: 'http://:{SECRET}@store'}}", "state.url", "write redis://"),
    (POOL + "models: {m: {pool: q}}", "models.m", "the pools are: p"),
    (POOL + "models: {m: {criticality: high}}", "models.m.criticality", "'critical'"),
    (POOL + "models: {m: {targets: [{name: a, weight: 0}]}}", "models.m", "a weight above 0"),
    (POOL.replace("static", "STATIC"), "pools.p.discovery[0].type", "did you mean 'static'?"),
    (POOL.replace("gpu-1:8000", f"'http://u:{SECRET}@h'"), "pools.p.discovery[0].endpoints[0]", "api_key"),
    ("pools:\n  p:", "pools.p.discovery", "add it"),
    ("pools: {p: {discovery: [{type: file, path: missing}]}}", "pools.p.discovery[0]", "missing"),
    (SCORER % "least-queue", "pools.p.scheduler.scorers[0].type", "that is a filter"),
    (SCORER % "{weight: 1}", "pools.p.scheduler.scorers[0]", "needs a `type`"),
    (SCORER % "{type: kv-cache, weight: .nan}", "pools.p.scheduler.scorers[0].weight", "number"),
    (
        FILTER % "{type: branch, when: shed, then: [{type: low-queue, treshold: 1}]}",
        "pools.p.scheduler.filters[0].then[0].treshold",
        "did you mean 'threshold'?",
    ),
    ("", "there are no back ends", "--backend URL"),
]


@pytest.mark.parametrize(("text", "key", "fix"), IN_THE_FILE, ids=[case[1] for case in IN_THE_FILE])
def test_an_error_names_the_file_the_key_and_the_fix(error, config_file, text, key, fix):
    message = error("--config", config_file(text))
    assert message.startswith(f"llmproxy: llmproxy.yaml: {key}") and fix in message


def test_every_problem_gets_a_line(error, config_file):
    assert len(error("--config", config_file(POOL + "listen: x\nlimits: {max_body: y}")).splitlines()) == 2


@pytest.mark.parametrize("path", ["missing.yaml", ".", ""])
def test_a_file_that_cannot_be_read(error, path):
    assert "cannot be read" in error("--config", path, "--backend", "a:1")


@pytest.mark.parametrize(
    ("flag", "value", "fix"),
    [
        ("--port", "http", "a number from 0 to 65535"),
        ("--host", "localhost:80", "with no port"),
        ("--backend", "ftp://a", "http"),
        ("--backends-file", "missing", "missing"),
        ("--dns", "vllm", "as in vllm:8000"),
        ("--dns", "vllm:http", "integer"),
        ("--scheduler", "fastest", "balanced"),
        ("--api-key", " ", "the key is empty"),
        ("--backend-key", "", "the key is empty"),
        ("--state", f"{SECRET}@store", "write redis://"),
        ("--admin", "localhost", "write HOST:PORT"),
        ("--log-level", "loud", "'debug'"),
    ],
)
def test_an_error_in_a_flag_names_the_flag_and_not_the_file(error, config_file, flag, value, fix):
    message = error("--config", config_file(POOL), "--backend", "a:1", flag, value)
    assert message.startswith(f"llmproxy: {flag} (LLMPROXY_") and fix in message


def test_an_empty_key_variable_does_not_open_the_door(error, monkeypatch):
    monkeypatch.setenv("LLMPROXY_API_KEY", "")
    assert "LLMPROXY_API_KEY): the key is empty" in error("--backend", "a:1")


def command(*arguments, **environ):
    words = [sys.executable, "-m", "llmproxy", *arguments]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environ, check=False)


def test_serve_exits_2_with_one_line_and_no_traceback(config_file):
    ended = command("serve", "--config", config_file(POOL + "lisen: 0"))
    assert ended.returncode == 2
    assert ended.stderr == "llmproxy: llmproxy.yaml: lisen: unknown key; did you mean 'listen'?\n"


def test_a_terminal_that_has_only_ascii(config_file):
    ended = command("check", "--config", config_file(POOL + "models: {modèle: }"), PYTHONIOENCODING="ascii")
    assert ended.returncode == 0 and "mod\\xe8le" in ended.stdout
