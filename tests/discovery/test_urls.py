import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmproxy.discovery.urls import parse_endpoint


@pytest.mark.parametrize(
    ("text", "url", "name"),
    [
        ("gpu-1:8000", "http://gpu-1:8000", "gpu-1:8000"),
        (" HTTP://GPU-1:8000/ ", "http://gpu-1:8000", "gpu-1:8000"),
        ("http://vllm_1:8000/v1/", "http://vllm_1:8000", "vllm_1:8000"),
        ("10.0.0.7:8000/v1/chat/completions", "http://10.0.0.7:8000", "10.0.0.7:8000"),
        ("https://llm.example/team/a/v1", "https://llm.example:443/team/a", "llm.example:443/team/a"),
        ("http://gpu/apiv1", "http://gpu:80/apiv1", "gpu:80/apiv1"),
        ("[0:0::1]:8000", "http://[::1]:8000", "[::1]:8000"),
        (
            "http://bücher.example/é",
            "http://xn--bcher-kva.example:80/%C3%A9",
            "xn--bcher-kva.example:80/%C3%A9",
        ),
    ],
)
def test_reads_what_people_type(text, url, name):
    spec = parse_endpoint(text)
    assert (spec.url, spec.name) == (url, name)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("", "no host"),
        (":8000", "no host"),
        ("8000", "not a host"),
        ("gpu-1", "gpu-1:8000"),
        ("gpu-1:0", "1 to 65535"),
        ("http://gpu-1:/v1", "1 to 65535"),
        ("[10.0.0.7]8000", "host cannot be read"),
        ("gpu-1:65536", "1 to 65535"),
        ("::1:8000", "brackets"),
        ("10.0.7:8000", "not a host"),
        ("grpc://gpu-1:8000", "http://"),
        ("a:1,b:2", "one URL"),
        ("a:1/x\r\nHost:b", "one URL"),
    ],
)
def test_says_how_to_fix_the_rest(text, fix):
    with pytest.raises(ValueError, match=fix):
        parse_endpoint(text)


@pytest.mark.parametrize("text", ["http://me:hunter2@gpu:1", "me:hunter2/x@gpu:1", "gpu:1/?key=hunter2"])
def test_refuses_secrets_without_repeating_them(text):
    with pytest.raises(ValueError) as caught:
        parse_endpoint(text)
    assert "hunter2" not in str(caught.value)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.sampled_from(["", "http://", "http://a", "a:1/", "http://[::1"]), st.text("a1:/[].%é \n-", max_size=8)
)
def test_an_accepted_url_has_a_name_that_fits_a_header(start, rest):
    try:
        spec = parse_endpoint(start + rest)
    except ValueError:
        return
    assert spec.name.isascii() and spec.name.isprintable()
    assert parse_endpoint(spec.url) == spec
