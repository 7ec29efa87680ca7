import pytest

from llmproxy.discovery.listing import ListingError, parse_listing


@pytest.mark.parametrize("escape", [b"\\UFFFFFFFF", b"\\U0101F600"])
def test_an_escape_that_names_no_character_is_an_error_with_a_line(escape):
    with pytest.raises(ListingError, match="line 2"):
        parse_listing(b'- gpu-1:8000\n- "%b"\n' % escape)
