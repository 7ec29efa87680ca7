"""Changes a body's `model` and leaves every other byte as it was."""

import codecs
import json
import re

from llmproxy.protocol.errors import Refused
from llmproxy.protocol.multipart import boundary_of, find_field

_KEY = rb'"(?:m|\\u006[dD])(?:o|\\u006[fF])(?:d|\\u0064)(?:e|\\u0065)(?:l|\\u006[cC])"'
_MEMBER = re.compile(_KEY + rb'\s*:\s*("(?:[^"\\]++|\\.)*+")')
_PUNCTUATION = re.compile(r"[ \t\r\n:,]*")


def rewrite_model(body: bytes, content_type: str, model: str) -> bytes:
    """`body` is one in which `read_body` found a model."""
    if boundary := boundary_of(content_type):
        value, place = model.encode(), find_field(body, boundary, b"model")
        assert place is not None
    elif (encoding := json.detect_encoding(body)) not in ("utf-8", "utf-8-sig"):
        # Unless it is named, Python would write the machine's byte order.
        order = "-le" if body.startswith(codecs.BOM_LE) else "-be"
        codec = encoding + order if encoding in ("utf-16", "utf-32") else encoding
        utf8 = body.decode(codec, "surrogatepass").encode("utf-8", "surrogatepass")
        text = rewrite_model(utf8, content_type, model).decode("utf-8", "surrogatepass")
        return text.encode(codec, "surrogatepass")
    else:
        value, place = json.dumps(model).encode(), _find_value(body)
    view = memoryview(body)
    return b"".join((view[: place.start], value, view[place.stop :]))


def _find_value(body: bytes) -> slice:
    members = _MEMBER.finditer(body)
    first = next(members, None)
    # The top-level member exists, so a lone match is it. Several need a walk to tell their depth.
    if first and not next(members, None):
        return slice(*first.span(1))
    try:
        return _walk_top_level(body.decode("latin-1"))  # one character a byte, so offsets carry over
    except RecursionError:
        raise Refused(400, "invalid_json", "The request body is nested too deeply.") from None


def _walk_top_level(text: str) -> slice:
    """Of several `model` members the last counts, as it does for the back end."""

    def skip_punctuation(position: int) -> int:
        run = _PUNCTUATION.match(text, position)
        assert run is not None
        return run.end()

    decode = json.JSONDecoder(parse_int=str).raw_decode
    found = slice(0, 0)
    position = skip_punctuation(text.index("{") + 1)
    while text[position] != "}":
        key, position = decode(text, position)
        start = skip_punctuation(position)
        _, end = decode(text, start)
        if key == "model":
            found = slice(start, end)
        position = skip_punctuation(end)
    return found
