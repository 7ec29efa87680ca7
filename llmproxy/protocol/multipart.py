"""Finds a small field in a multipart form, in place: the upload is neither parsed nor copied."""

import re

_BOUNDARY = re.compile(r';\s*boundary=(?:"([^"]+)"|([^\s;]+))', re.IGNORECASE)
# Quoted text is passed over whole, since a file's name may hold anything.
_NAME = re.compile(
    rb'\r\ncontent-disposition:(?:[^\r";]++|"(?:[^\r"\\]|\\.)*+"|;)*?;\s*name="?([^";\r]*)', re.IGNORECASE
)
_MAX_PART_HEAD = 2048


def boundary_of(content_type: str) -> bytes | None:
    """None unless this is a multipart form."""
    if content_type[:19].lower() != "multipart/form-data" or not (found := _BOUNDARY.search(content_type)):
        return None
    return (found[1] or found[2]).encode("utf-8", "surrogateescape")


def find_field(body: bytes, boundary: bytes, name: bytes) -> slice | None:
    """Where the value stands. Of several, the last counts, as it does for the back end."""
    delimiter = b"\r\n--" + boundary
    found = None
    start = body.find(delimiter[2:])
    while start >= 0 and (end := body.find(delimiter, start + 1)) >= 0:
        head_end = body.find(b"\r\n\r\n", start, min(end, start + _MAX_PART_HEAD))
        if head_end >= 0 and (field := _NAME.search(body, start, head_end)) and field[1] == name:
            found = slice(head_end + 4, end)
        start = end
    return found
