import traceback

import pytest

from llmproxy.config.errors import ConfigError
from llmproxy.config.urls import parse_http_url
from tests.support.fleet import plugin


def test_nothing_is_normalised():
    url = parse_http_url("HTTP://Gpu:80/a/../%7e?b=c+d")
    assert (url.raw_host, url.explicit_port, url.raw_path_qs) == ("Gpu", 80, "/a/../%7e?b=c+d")


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("hunter2", "begin it with http://"),
        ("http://me:hunter2@", "no host"),
        ("http://me:hunter2", "write a port"),
        ("http://me:hunter2@h:70000", "write a port"),
        ("http://me:hunter2@[::1", "host cannot be read"),
        ("http://[hunter2:]", "host cannot be read"),
        ("http://hunter2℀", "host cannot be read"),
    ],
)
def test_an_error_gives_the_fix_and_no_part_of_the_url(text, fix):
    with pytest.raises(ValueError, match=fix) as caught:
        parse_http_url(text)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", ["http://10.0.0.256/hunter2", "http://h/hunter2\x01", "http://h:x/hunter2"])
def test_a_webhook_that_could_never_be_called_is_a_config_error(url):
    with pytest.raises(ConfigError, match="up: must be a URL") as caught:
        plugin("activator", "webhook", up=url, down="http://h")
    assert "hunter2" not in str(caught.value)
