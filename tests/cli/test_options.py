"""Flags win over variables, which win over the file."""

import argparse
from operator import attrgetter

import pytest

from llmproxy.cli.options import add_config_arguments, config_source

POOL = "pools: {default: {discovery: [{type: static, endpoints: [file:1]}]}}\n"


def load(*flags, **environ):
    add_config_arguments(parser := argparse.ArgumentParser())
    return config_source(parser.parse_args(flags), environ).load()


def secret(path):
    return lambda config: path(config).get_secret_value()


def default(config):
    return config.pools["default"]


SETTINGS = {
    "host": (POOL + "listen: '{}:80'", attrgetter("listen.host"), ("a", "b", "::1")),
    "port": (POOL + "listen: 'h:{}'", lambda c: str(c.listen.port), ("1", "2", "0")),
    "admin": (
        POOL + "admin: {listen: '{}'}",
        lambda c: str(c.admin.listen),
        [f"localhost:{n}" for n in "123"],
    ),
    "admin-key": (POOL + "admin: {key: {}}", secret(attrgetter("admin.key")), "abc"),
    "api-key": (POOL + "auth: {keys: [{name: n, key: {}}]}", secret(lambda c: c.auth.keys[0].key), "abc"),
    "state": (POOL + "state: {url: '{}'}", secret(attrgetter("state.url")), [f"redis://{n}" for n in "abc"]),
    "log-level": (POOL + "log: {level: {}}", attrgetter("log.level"), ("debug", "error", "warning")),
    "log-format": (POOL + "log: {format: {}}", attrgetter("log.format"), ("json", "text", "json")),
    "backend": (POOL.replace("file:1", "{}"), lambda c: default(c).discovery[0]["endpoints"][0], "abc"),
    "backend-key": (POOL.replace("{disc", "{api_key: {}, disc"), secret(lambda c: default(c).api_key), "abc"),
    "scheduler": (
        POOL.replace("{disc", "{scheduler: {}, disc"),
        lambda c: default(c).scheduler,
        ("gateway", "round-robin", "least-requests"),
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_precedence(config_file, name):
    template, read, (in_file, in_variable, in_flag) = SETTINGS[name]
    environ = {"LLMPROXY_CONFIG": config_file(template.replace("{}", in_file))}
    assert read(load(**environ)) == in_file
    environ[f"LLMPROXY_{name.upper().replace('-', '_')}"] = in_variable
    assert read(load(**environ)) == in_variable
    assert read(load(f"--{name}", in_flag, **environ)) == in_flag


def test_holding_is_on_under_balanced_unless_a_flag_says_otherwise():
    def holds(*flags, **environ):
        return default(load("--backend", "a", *flags, **environ)).holds

    assert holds() and not holds("--no-hold") and not holds(LLMPROXY_HOLD="0")
    assert not holds("--scheduler", "gateway") and holds("--scheduler", "gateway", "--hold")


def test_switches_can_be_turned_both_ways():
    environ = {"LLMPROXY_BACKEND": "a", "LLMPROXY_ACCESS_LOG": "0", "LLMPROXY_REUSE_PORT": "true"}
    by_variables, by_flags = load(**environ), load("--access-log", "--no-reuse-port", **environ)
    assert (by_variables.log.access, by_variables.reuse_port) == (False, True)
    assert (by_flags.log.access, by_flags.reuse_port) == (True, False)


def test_a_log_level_may_be_in_capitals():
    assert load("--backend", "a", LLMPROXY_LOG_LEVEL="DEBUG").log.level == "debug"


def test_host_and_port_each_leave_the_other_as_it_is(config_file):
    path = config_file(POOL + "listen: 0.0.0.0:9000")
    assert str(load("--config", path, "--port", "1").listen) == "0.0.0.0:1"
    assert str(load("--config", path, "--host", "[::1]").listen) == "[::1]:9000"
    assert str(load("--backend", "a").listen) == "127.0.0.1:8080"


def test_the_variables_of_a_kubernetes_service_named_llmproxy_change_nothing():
    service = {
        "LLMPROXY_PORT": "tcp://10.96.0.7:8080",
        "LLMPROXY_PORT_8080_TCP": "tcp://10.96.0.7:8080",
        "LLMPROXY_PORT_8080_TCP_PORT": "8080",
        "LLMPROXY_SERVICE_HOST": "10.96.0.7",
        "LLMPROXY_SERVICE_PORT": "80",
        "LLMPROXY_ADMIN_PORT": "tcp://10.96.0.8:8081",
    }
    assert load("--backend", "a", **service, LLMPROXY_HOST="") == load("--backend", "a")


def test_a_variable_lists_with_commas_or_spaces():
    config = load(LLMPROXY_BACKEND="a:1, b:2\nc:3,", LLMPROXY_API_KEY="one,two\n")
    assert default(config).discovery[0]["endpoints"] == ["a:1", "b:2", "c:3"]
    assert [entry.key.get_secret_value() for entry in config.auth.keys] == ["one", "two"]


def test_the_back_end_flags_fill_the_default_pool_beside_those_of_the_file(config_file, tmp_path):
    flags = "--backend a --backend b c --backends-file list --dns vllm:8000 --dns _http._tcp.vllm"
    path = config_file(POOL.replace("default", "own"))
    config = load("--config", path, "--scheduler", "gateway", *flags.split())
    assert default(config).discovery == (
        {"type": "static", "endpoints": ["a", "b", "c"]},
        {"type": "file", "path": str(tmp_path / "list")},
        {"type": "dns", "name": "vllm", "port": "8000"},
        {"type": "dns", "name": "_http._tcp.vllm", "record": "SRV"},
    )
    assert [pool.scheduler for pool in config.pools.values()] == ["balanced", "gateway"]
    assert load("--config", path, "--scheduler", "gateway").pools["own"].scheduler == "gateway"


def test_a_key_with_no_value_has_its_default(config_file):
    blanks = "listen:\nadmin:\nlog:\nmodels:\nsessions:\n  ttl:\n"
    flags = ("--port", "1", "--log-level", "error")
    assert load("--config", config_file(POOL + blanks), *flags) == load("--config", config_file(POOL), *flags)


def test_a_pool_overrides_only_the_timeouts_that_it_names(config_file):
    text = POOL.replace("{disc", "{timeouts: {idle: 5s, reply: }, disc") + "timeouts: {idle: 1m, reply: 2m}"
    config = load("--config", config_file(text))
    timeouts = config.timeouts_of(default(config))
    assert (timeouts.idle, timeouts.reply, timeouts.connect) == (5, 120, 3)
