"""Every file and URL that the release accepted is read as the release read it."""

import pytest

from tests.released import formats, samples
from tests.released.recorded import recorded

READ_AS = recorded("formats")


@pytest.mark.parametrize("name", READ_AS["configs"])
def test_config_files(name, tmp_path):
    assert formats.read_config(samples.CONFIGS[name], tmp_path) == READ_AS["configs"][name]


@pytest.mark.parametrize("name", READ_AS["lists"])
def test_lists_of_back_ends(name, tmp_path):
    assert formats.read_list(samples.LISTS[name], tmp_path) == READ_AS["lists"][name]


@pytest.mark.parametrize("text", READ_AS["endpoint_urls"])
def test_endpoint_urls(text):
    assert formats.read_endpoint_url(text) == READ_AS["endpoint_urls"][text]


@pytest.mark.parametrize("text", READ_AS["store_urls"])
def test_store_urls(text):
    assert formats.read_store_url(text) == READ_AS["store_urls"][text]
