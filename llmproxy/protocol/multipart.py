"""Finds a small field in a multipart form, in place: the upload is neither parsed nor copied."""

import re

_FORM_TYPE = "multipart/form-data"
_BOUNDARY = re.compile(r';\s*boundary=(?:"([^"]+)"|([^\s;]+))', re.IGNORECASE)
# Quoted text is skipped whole, since a file's name may hold anything.
_NAME = re.compile(
    rb'\r\ncontent-disposition:(?:[^\r";]++|"(?:[^\r"\\]|\\.)*+"|;)*?;\s*name="?([^";\r]*)', re.IGNORECASE
)
_MAX_PART_HEAD = 2048


def boundary_of(content_type: str) -> bytes | None:
    """None unless this is a multipart form."""
    if content_type[: len(_FORM_TYPE)].lower() != _FORM_TYPE:
        return None
    found = _BOUNDARY.search(content_type)
    if not found:
        return None
    return (found[1] or found[2]).encode("utf-8", "surrogateescape")


def find_field(body: bytes, boundary: bytes, name: bytes) -> slice | None:
    """Locates the field's value. If the field is repeated, the back end takes the last, so we do."""
    delimiter = b"\r\n--" + boundary
    found = None
    start = body.find(delimiter[2:])  # The first delimiter needs no line break before it.
    while start >= 0 and (end := body.find(delimiter, start + 1)) >= 0:
        head_end = body.find(b"\r\n\r\n", start, min(end, start + _MAX_PART_HEAD))
        if head_end >= 0 and (field := _NAME.search(body, start, head_end)) and field[1] == name:
            found = slice(head_end + 4, end)
        start = end
    return found
