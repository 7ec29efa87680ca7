import pytest

from llmproxy.discovery.static import StaticDiscovery


async def test_yields_urls_and_mappings_once_each(follow):
    named = {"url": "b:2", "name": "two", "labels": {"rack": 7, "spot": True}}
    specs = await follow(StaticDiscovery(["a:1", "http://a:1/v1", named])).sees("a:1", "two")
    assert (specs["two"].url, specs["two"].labels) == ("http://b:2", {"rack": "7", "spot": "true"})


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"url": "a:1", "name": "x"}, {"url": "b:1", "name": "x"}], "two different endpoints are named 'x'"),
        ([{"url": "a:1", "name": "x\r\ny"}], "printable ASCII"),
        ([8000], "write a URL"),
    ],
)
def test_refuses_bad_entries(entries, message):
    with pytest.raises(ValueError, match=message):
        StaticDiscovery(entries)
