"""Every file and URL that a release accepted is read as that release read it."""

import pytest

from tests.released import formats, samples
from tests.released.recorded import recorded


def cases(kind):
    return [
        pytest.param(sample, read_as, id=f"{release}-{sample}")
        for release, recording in recorded("formats").items()
        for sample, read_as in recording[kind].items()
    ]


@pytest.mark.parametrize(("name", "read_as"), cases("configs"))
def test_config_files(name, read_as, tmp_path):
    assert formats.read_config(samples.CONFIGS[name], tmp_path) == read_as


@pytest.mark.parametrize(("name", "read_as"), cases("lists"))
def test_lists_of_back_ends(name, read_as, tmp_path):
    assert formats.read_list(samples.LISTS[name], tmp_path) == read_as


@pytest.mark.parametrize(("text", "read_as"), cases("endpoint_urls"))
def test_endpoint_urls(text, read_as):
    assert formats.read_endpoint_url(text) == read_as


@pytest.mark.parametrize(("text", "read_as"), cases("store_urls"))
def test_store_urls(text, read_as):
    assert formats.read_store_url(text) == read_as
