import pytest

from llmproxy.config.values import parse_address, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("500ms", 0.5),
        ("5s", 5),
        ("60m", 3600),
        ("1.5h", 5400),
        ("2d", 172800),
        ("90", 90),
        ("1.5E+01", 15),
        (" .5 S", 0.5),
        (3, 3),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-1s", "1,5s", "1h30m", "5 weeks", "nan", True, [5]])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="write 500ms"):
        parse_duration(text)


@pytest.mark.parametrize(("text", "size"), [("64MiB", 2**26), ("1 GB", 10**9), ("1.5kib", 1536), ("12", 12)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["64M", "big", pytest.param("9" * 400, id="past any float")])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="write 512KiB"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "address", "loopback"),
    [
        ("8080", "127.0.0.1:8080", True),
        (":8080", "0.0.0.0:8080", False),
        ("http://localhost:80/", "localhost:80", True),
        ("[::1]:8080", "[::1]:8080", True),
        ("[::]:0", "[::]:0", False),
        ("gw.internal:80", "gw.internal:80", False),
    ],
)
def test_addresses(text, address, loopback):
    assert (str(parse_address(text)), parse_address(text).is_loopback) == (address, loopback)


@pytest.mark.parametrize(
    "text", ["", "0.0.0.0", "::1", "a:65536", "a b:80", "https://a:80", "a:80:80", "a:８０"]
)
def test_what_is_no_address(text):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        parse_address(text)
